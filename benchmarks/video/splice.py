"""Splice the sample videos as splice.csv says, and ask for each part by its sentence.

python -m benchmarks.video.splice VIDEOS WORK
"""

import argparse
import csv
from pathlib import Path

import av
from PIL import ImageOps

from vtgfast.video.decoding import open_video

RATE = 10
SIZE = (640, 360)


def read_parts(name="splice.csv"):
    """(video, start, end, query) rows. They are model-labelled."""
    with open(Path(__file__).with_name(name), newline="") as file:
        rows = list(csv.DictReader(file))
    return [(row["video"], float(row["start"]), float(row["end"]), row["query"]) for row in rows]


def splice(videos, parts, out):
    """Write the parts one after another, and give each query's window in the result."""
    windows, written = {}, 0
    with av.open(str(out), "w") as container:
        stream = container.add_stream("libx264", rate=RATE, options={"preset": "veryfast", "crf": "18"})
        stream.width, stream.height = SIZE
        for name, start, end, query in parts:
            first, last = written, written + round((end - start) * RATE)
            with open_video(str(Path(videos, name))) as video:
                for frame, count in video.sample(RATE, round(start * RATE)):
                    picture = ImageOps.pad(frame.to_image(), SIZE)
                    for _ in range(min(count, last - written)):
                        container.mux(stream.encode(av.VideoFrame.from_image(picture)))
                        written += 1
                    if written == last:
                        break
            windows[query] = (first / RATE, written / RATE)
        container.mux(stream.encode())
    return windows


def iou(window, moment):
    overlap = max(0, min(window[1], moment.end) - max(window[0], moment.start))
    return overlap / (window[1] - window[0] + moment.end - moment.start - overlap)


def main():
    from vtgfast.video import Library

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", help="the folder of sample videos")
    parser.add_argument("work", type=Path, help="a folder for the spliced video")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    windows = splice(arguments.videos, read_parts(), arguments.work / "spliced.mp4")
    library, hits = Library(arguments.work / "spliced.mp4"), 0
    for query, window in windows.items():
        best = library.find(query, top=1)[0]
        hits += iou(window, best) >= 0.5
        print(f"IoU {iou(window, best):.2f}  {window} found as ({best.start}, {best.end})  {query}")
    print(f"{hits} of {len(windows)} at IoU 0.5")


if __name__ == "__main__":
    main()

"""Peak memory to extract and to search a video of six minutes and one of an hour, and the encoder's share.

python -m benchmarks.video.long VIDEO WORK [--encoder NAME] [--fps X]

VIDEO is repeated to each length. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import av


def repeat(video, out, seconds):
    """Without decoding; the last copy stops at a keyframe."""
    with av.open(str(video)) as source, av.open(str(out), "w") as container:
        given = source.streams.video[0]
        stream = container.add_stream_from_template(given)
        packets = [(bytes(p), p.pts, p.dts, p.duration, p.is_keyframe) for p in source.demux(given) if p.size]
        length, shift = max(pts + duration for _, pts, _, duration, _ in packets), 0
        while True:
            for data, pts, dts, duration, is_keyframe in packets:
                if is_keyframe and (pts + shift) * given.time_base >= seconds:
                    return out
                packet = av.Packet(data)
                packet.pts, packet.dts, packet.duration = pts + shift, dts + shift, duration
                packet.stream, packet.time_base, packet.is_keyframe = stream, given.time_base, is_keyframe
                container.mux(packet)
            shift += length


def measured(*arguments):
    """A command's JSON, and its peak resident memory in MB."""
    command = [sys.executable, "-m", "vtgfast", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return json.loads(output), usage.ru_maxrss * 1.024e-3


def extract_and_search(video, work, seconds, *options):
    path, store = repeat(video, work / f"{seconds}.mp4", seconds), work / f"store-{seconds}"
    done, extracting = measured("extract", path, "--out", store, *options)
    return done, extracting, measured("find", "a red car", store)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", help="an MP4 file")
    parser.add_argument("work", type=Path, help="a new folder")
    arguments, options = parser.parse_known_args()
    arguments.work.mkdir(parents=True)
    for seconds in (360, 3600):
        done, extracting, searching = extract_and_search(arguments.video, arguments.work, seconds, *options)
        print(
            f"{seconds} s, {done['frames']} frames in {done['seconds']:.0f} s "
            f"(estimated {done['estimated_seconds']:.0f}), {done['encoder_seconds'] / done['seconds']:.0%} "
            f"in the encoder; extract {extracting:.0f} MB, find {searching:.0f} MB"
        )


if __name__ == "__main__":
    main()

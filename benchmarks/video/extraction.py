"""`extract`, decoding included, against transformers' float32 tower alone on the same frames.

python -m benchmarks.video.extraction VIDEO [--libraries]

`--libraries` adds the tower under bfloat16 autocast, in ONNX Runtime and in OpenVINO, if they are installed.
"""

import argparse
import importlib.util
import io
import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from vtgfast.data.features.store import Store
from vtgfast.data.text.pretrained import load_pretrained
from vtgfast.video.decoding import open_video
from vtgfast.video.encoders import DEFAULT_ENCODER, open_encoder
from vtgfast.video.extraction.command import update
from vtgfast.video.frames import FrameConverter

ROUNDS = 5


class Tower(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = load_pretrained(DEFAULT_ENCODER, "the encoder")[1].vision_model

    def forward(self, pixels):
        return self.model(pixel_values=pixels).pooler_output


def batches_of(path, encoder):
    with open_video(path) as video:
        converter, side = FrameConverter(video.pixel_aspect), encoder.framing.side
        frames = [frame for frame, count in video.sample(1, 0) for _ in range(count)]
        pictures = np.stack([converter.to_rgb(frame, side, side) for frame in frames])
    if (pictures[1:] == pictures[:-1]).all((1, 2, 3)).any():
        raise SystemExit(f"{path} repeats a frame, which extract would encode only once")
    return (torch.from_numpy(pictures).permute(0, 3, 1, 2) / 127.5 - 1).contiguous().split(encoder.batch_size)


def libraries(tower, example):
    found, exported = {}, io.BytesIO()
    torch.onnx.export(tower, (example,), exported, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        found["transformers, bfloat16 autocast"] = torch.autocast("cpu", torch.bfloat16)(tower.forward)
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(exported.getvalue(), options)
        found["ONNX Runtime"] = lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
    if importlib.util.find_spec("openvino"):
        import openvino

        core, threads = openvino.Core(), {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
        compiled = core.compile_model(core.read_model(exported.getvalue()), "CPU", threads)
        found["OpenVINO"] = lambda x: torch.from_numpy(compiled(x.numpy())[0])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("--libraries", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    encoder, tower = open_encoder(DEFAULT_ENCODER, torch.device("cpu")), Tower().eval().requires_grad_(False)
    batches = batches_of(arguments.video, encoder)
    towers = {"transformers": tower} | (libraries(tower, batches[0]) if arguments.libraries else {})

    def extract():
        with tempfile.TemporaryDirectory() as folder:
            (video,) = update(Path(folder), [arguments.video], encoder, 1.0, 0)[1].values()
            return torch.tensor(Store(folder).pooled(video))

    jobs = {"extract": extract} | {
        name: lambda run=run: torch.cat([run(batch) for batch in batches]) for name, run in towers.items()
    }
    with torch.inference_mode():
        rows, times = {name: job().float() for name, job in jobs.items()}, {name: [] for name in jobs}
        for _ in range(ROUNDS):
            for name, job in jobs.items():
                began = time.perf_counter()
                job()
                times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        cosine = torch.cosine_similarity(rows[name], rows["transformers"]).min()
        print(
            f"{name:32} {len(rows[name]) / seconds:5.2f} frames/s  ratio {seconds / medians['extract']:.2f}  "
            f"least cosine {cosine:.5f} in {len(rows[name])} frames"
        )


if __name__ == "__main__":
    main()

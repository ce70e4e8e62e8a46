"""With real models: parity with their own preprocessing, speed end to end, and the web app.

It needs the repository's root and examples/ on PYTHONPATH.
"""

import argparse
import asyncio
import http.client
import json
import os
import statistics
import threading
import time
from pathlib import Path

import av
import numpy as np
import onnxruntime
from av.video.reformatter import Interpolation
from export_model import CACHE, model_folder
from harness import machine, race, ratio, verdict

from stages import Decode, Format, Infer, Resize, preprocessing
from tests.support.web import request, wait_for, web_app

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def report_parity(args):
    """The reference is FFmpeg's RGB, with careful rounding, through the model's own processor.

    The baseline is PyAV's plain `to_image()` through that processor. It shows how far rounding
    alone moves the model.
    """
    import transformers

    folder = model_folder("microsoft/resnet-50")
    made = getattr(transformers, "ConvNextImageProcessorPil", transformers.ConvNextImageProcessor)
    processor, session = (
        made.from_pretrained(folder),
        onnxruntime.InferenceSession(folder / "model.onnx"),
    )
    careful = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    stages = preprocessing(folder, batch_size=8) | Infer(session)
    pairs = {"streamkit": [], "to_image()": []}

    def logits_of(image):
        pixels = processor(image, return_tensors="np")["pixel_values"]
        return session.run(None, {"pixels": pixels})[0][0]

    for video in args.videos:
        batches = asyncio.run((Decode(video, count=args.frames) | stages).collect())
        ours = {r.info.index: r.outputs["logits"] for batch in batches for r in batch}
        with av.open(video) as container:
            for index, frame in enumerate(container.decode(video=0)):
                if index in ours:
                    image = frame.reformat(format="rgb24", interpolation=careful).to_image()
                    reference = logits_of(image)
                    pairs["streamkit"].append((ours[index], reference))
                    pairs["to_image()"].append((logits_of(frame.to_image()), reference))
        for name, each in pairs.items():
            print(f"{Path(video).name}, {name}: {agreement(each[-len(ours) :])}")
    for name, each in pairs.items():
        print(f"all, {name}: {agreement(each)}")


def agreement(pairs):
    ours, theirs = map(np.array, zip(*pairs, strict=True))
    same, errors = ours.argmax(1) == theirs.argmax(1), np.abs(ours - theirs)
    return (
        f"top-1 agrees on {same.sum()} of {len(same)} ({same.mean():.1%}); logits differ by "
        f"{errors.mean():.3f} on average and {errors.max():.2f} at most, of std {theirs.std():.2f}"
    )


def resnet18():
    if not (path := CACHE / "timm--resnet18.a1_in1k.onnx").exists():
        import timm
        import torch

        CACHE.mkdir(parents=True, exist_ok=True)
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        how = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}, "dynamo": False}
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, **how)
    return path


def opencv_loop(video, frames, model, threads, batch_size, spinning):
    import cv2

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spinning)))
    session = onnxruntime.InferenceSession(model, options)

    def run():
        capture, batch = cv2.VideoCapture(video), np.empty((batch_size, 3, 224, 224), np.float32)
        for n in range(frames):
            picture = cv2.cvtColor(cv2.resize(capture.read()[1], (224, 224)), cv2.COLOR_BGR2RGB)
            row = batch[n % batch_size]
            np.multiply(picture.transpose(2, 0, 1), 1 / (255 * STD[:, None, None]), out=row)
            row -= (MEAN / STD)[:, None, None]
            if (n + 1) % batch_size == 0:
                session.run(None, {"pixels": batch})
        capture.release()
        return frames

    return run


def report_speed(args):
    model, frames, cores = resnet18(), 96, len(os.sched_getaffinity(0))
    prepare = Resize(224, 224, batch_size=8) | Format(layout="nchw", mean=MEAN, std=STD)
    for video in args.videos[:: max(1, len(args.videos) - 1)]:
        end = asyncio.run(Decode(video, every=frames).collect())[1].info.time
        settings = [(1, 1, True), *((cores, n, spins) for n in (1, 8) for spins in (True, False))]
        loops = {each: opencv_loop(video, frames, model, *each) for each in settings}
        best = max(loops, key=lambda each: race({"": loops[each]}, 1)[""][0])
        contestants = {"OpenCV": loops[best]}
        for n in (1, cores):
            pipeline = Decode(video, end=end) | prepare | Infer(model, concurrency=n)
            contestants[f"concurrency={n}"] = lambda p=pipeline: (
                asyncio.run(p.run()).stages[-1].consumed
            )
        rates = race(contestants, args.rounds)
        print(f"{Path(video).name}; OpenCV's best (threads, batch, spinning) is {best}")
        for name, values in rates.items():
            lead = ratio(values, rates["OpenCV"])[1]
            print(f"  {name}: {statistics.median(values):.1f} frames/s, {lead}")


def report_web(args):
    def browse():
        while not done.wait(0.2):
            for path in ("/state", *(f"/cameras/{n}/picture" for n in range(4))):
                request(port, "GET", path)

    def cameras():
        return json.loads(request(port, "GET", "/state")[1])["cameras"]

    done, times = threading.Event(), []
    with web_app(*(args.videos * 4)[:4], "--model", "microsoft/resnet-50", cwd=None) as port:
        for n in range(4):
            request(port, "PUT", f"/cameras/{n}")
        wait_for(lambda: all("time" in camera for camera in cameras()))
        (browser := threading.Thread(target=browse)).start()
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for _ in range(2000):
            time.sleep(0.01)
            started = time.perf_counter()
            connection.request("GET", "/health")
            connection.getresponse().read()
            times.append(1000 * (time.perf_counter() - started))
        done.set()
        browser.join()
        stages = json.loads(request(port, "GET", "/state")[1])["stages"]
    median, p99, worst = np.percentile(times, [50, 99, 100])
    print(
        f"a trivial route: {median:.1f} ms, p99 {p99:.1f}, worst {worst:.1f}: {verdict(p99 < 20)}"
    )
    rate = next(stage["rate"] for stage in stages if stage["name"] == "Infer")
    print(f"meanwhile the model took {rate:.1f} frames/s")


def main():
    reports = {"parity": report_parity, "speed": report_speed, "web": report_web}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=os.path.abspath)
    parser.add_argument("--frames", type=int, default=50, help="of each video, for parity")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=reports)
    args = parser.parse_args()
    print(machine())
    for name, report in reports.items():
        if args.only in (None, name):
            report(args)


if __name__ == "__main__":
    main()

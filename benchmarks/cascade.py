"""A cascade on eight cameras: the CPU that it takes, against a threaded OpenCV loop.

Each camera plays the given file, as fast as it is taken, so both ways see every frame. A small
convolutional detector gives four boxes that move with the picture, and a small classifier runs on
each. The loop has a thread for each camera, and batches the crops of each frame. Both ways use
OpenCV's bilinear filter, and one thread for each call of a model, which takes the least CPU.
"""

import argparse
import asyncio
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import numpy as np
import onnxruntime
from harness import machine, race, ratio, verdict
from onnx import TensorProto, helper, numpy_helper

from stages import Decode, Detect, Detections, Format, Infer, Resize, VideoReader
from streamkit import ForEach, Merge, Unbatch

SCENE, CROP, BOXES, CLASSES = 320, 64, 4, 10
MUST = 1.3


def model(side, scale, offset, seed):
    """Three strided convolutions, a mean and a linear layer. Its output has `offset`'s shape."""
    random = np.random.default_rng(seed)
    nodes, constants, last, channels = [], {}, "pixels", 3
    for width in (8, 16, 32):
        constants[f"w{width}"] = random.normal(0, (4.5 * channels) ** -0.5, (width, channels, 3, 3))
        how = {"strides": [2, 2], "pads": [1] * 4}
        nodes.append(helper.make_node("Conv", [last, f"w{width}"], [f"c{width}"], **how))
        nodes.append(helper.make_node("Relu", [f"c{width}"], [last := f"r{width}"]))
        channels = width
    constants["linear"] = (random.normal(size=(channels, *offset.shape)) * scale).reshape(32, -1)
    constants["offset"] = offset.ravel()
    nodes += [
        helper.make_node("GlobalAveragePool", [last], ["mean"]),
        helper.make_node("Flatten", ["mean"], ["features"]),
        helper.make_node("Gemm", ["features", "linear", "offset"], ["flat"]),
        helper.make_node("Reshape", ["flat", "shape"], ["output"]),
    ]
    graph = helper.make_graph(
        nodes,
        "small",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["n", 3, side, side])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.float32(value), name) for name, value in constants.items()]
        + [numpy_helper.from_array(np.array([-1, *offset.shape]), "shape")],
    )
    opsets = [helper.make_opsetid("", 13)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    data = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    return onnxruntime.InferenceSession(data, options)


def models():
    """Return a detector, whose rows are a box, a score and a class, and a classifier."""
    rows = [
        [30 + 60 * n, 40 + 30 * n, 90 + 60 * n, 150 + 30 * n, 0.9 - n / 20, 0] for n in range(4)
    ]
    detector = model(SCENE, np.array([6, 6, 6, 6, 0, 0]), np.array(rows), 1)
    return detector, model(CROP, 1, np.zeros(CLASSES), 2)


def ours(video, cameras, detector, classifier):
    def running(session, side, batch_size):
        resize = Resize(side, side, antialias=False, batch_size=batch_size, batch_timeout=0.02)
        return resize | Format(layout="nchw") | Infer(session)

    sources = (Decode(video, name=str(n), keep_frame=True) for n in range(cameras))
    pipeline = Merge(*sources) | running(detector, SCENE, cameras) | Detect("yolov10") | Unbatch()
    found = [[] for _ in range(cameras)]
    cascade = pipeline | ForEach(Detections.crops, running(classifier, CROP, cameras * BOXES))

    async def consume():
        async with cascade.open() as run:
            async for detections, results in run:
                logits = [result.outputs["output"] for result in results]
                found[int(detections.info.source)].append((detections.boxes, logits))

    asyncio.run(consume())
    return found


def opencv(video, cameras, detector, classifier):
    def run(session, images, side):
        blob = cv2.dnn.blobFromImages(images, 1 / 255, (side, side), swapRB=True)
        return session.run(None, {"pixels": blob})[0]

    def watch(_):
        found, capture = [], cv2.VideoCapture(video, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        while (image := capture.read()[1]) is not None:
            rows = run(detector, [image], SCENE)[0]
            size = np.tile(image.shape[1::-1], 2)
            boxes = np.clip(rows[rows[:, 4] > 0.5, :4] * size / SCENE, 0, size)
            crops = [image[y0:y1, x0:x1] for x0, y0, x1, y1 in boxes.round().astype(int)]
            found.append((boxes, run(classifier, crops, CROP)))
        return found

    with ThreadPoolExecutor(cameras) as pool:
        return list(pool.map(watch, range(cameras)))


def floor(video, detector, classifier):
    """Only decode, and run the models on tensors that are ready. No program can take less."""
    scene, crops = np.ones((1, 3, SCENE, SCENE), "f4"), np.ones((BOXES, 3, CROP, CROP), "f4")
    with av.open(video) as container:
        container.streams.video[0].codec_context.thread_count = 1
        count = sum(1 for _ in container.decode(video=0))
    for _ in range(count):
        detector.run(None, {"pixels": scene})
        classifier.run(None, {"pixels": crops})
    return count


def measure(video, args, folder):
    with VideoReader(video) as opened:
        opened.cut(start := f"{folder}/start.mp4", end=args.seconds, widen=True, overwrite=True)
    found, job = {}, (start, args.cameras, *models())

    def timed(way):
        found[way] = [row for camera in way(*job) for row in camera]
        return len(found[way])

    ways = {"ours": lambda: timed(ours), "opencv": lambda: timed(opencv)}
    ways["floor"] = lambda: sum(floor(start, *job[2:]) for _ in range(args.cameras))
    rates = race(ways, args.rounds, time.process_time)
    (boxes, logits), (their_boxes, their_logits) = (
        map(np.array, zip(*found[way], strict=True)) for way in (ours, opencv)
    )
    box_error = np.abs(boxes - their_boxes).max() / their_boxes.max()
    logit_error = np.abs(logits - their_logits).mean() / np.abs(their_logits).mean()
    median, text = ratio(rates["ours"], rates["opencv"])
    costs = ", ".join(f"{name} {1000 / np.median(each):.2f}" for name, each in rates.items())
    print(f"{video}: ms of CPU a frame: {costs}; {text} times less")
    print(f"  the floor is {ratio(rates['floor'], rates['opencv'])[1]} times less than the loop")
    print(f"  boxes differ by at most {box_error:.1%}, and logits by {logit_error:.1%} on average")
    if box_error > 0.01 or logit_error > 0.05:
        raise SystemExit("the results differ")
    return median


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+")
    parser.add_argument("--cameras", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=4, help="of each video")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(machine())
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as folder:
        mean = np.exp(np.log([measure(video, args, folder) for video in args.videos]).mean())
    print(f"geometric mean {mean:.2f}: must {MUST}, {verdict(mean >= MUST)}")


if __name__ == "__main__":
    main()

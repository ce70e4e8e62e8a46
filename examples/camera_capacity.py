"""How many 1080p cameras fit a device, and at which batch size? Plans it, and draws the answer.

The built-in profiles' costs are placeholders: put in your card's before you trust the figures.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from stages import Format, Resize, Synthetic, TensorBatch
from streamkit import Cost, DeviceMemoryError, Merge, Profile, Stage
from streamkit.planning import plan

SIDE, FPS, BATCH_SIZES = 640, 25, (1, 2, 4, 8, 16)


class Model(Stage[TensorBatch, TensorBatch]):
    """Stands in for inference, which takes the time that the profile gives it."""

    input_memory = "device"

    async def work(self, context):
        async def infer(batch):
            (scores,) = await context.device.empty(((len(batch), 1, 1, 128), "float16"))
            await context.queue.run(lambda tensors, out: out.fill(0), batch, scores, writes=scores)
            return TensorBatch(scores, batch.infos)

        await context.map(infer)


def latency(profile, cameras, batch_size, args):
    """Return the 99th percentile in ms, or None if the device falls behind or is too small."""
    camera = Synthetic(1920, 1080, seconds=args.seconds, fps=FPS, live=True)
    pipeline = (
        Merge(*[camera] * cameras)
        | Resize(SIDE, SIDE, batch_size=batch_size, batch_timeout=1 / FPS, fit="letterbox", cores=8)
        | Format(dtype="float16", align=profile.channel_alignment)
        | Model()
    )
    try:
        result = plan(pipeline, profile)
    except DeviceMemoryError:
        return None
    keeps_up = not result.dropped and result.stats.elapsed < args.seconds + args.latency / 1000
    return 1000 * result.latency_p99 if keeps_up else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="mlu", choices=["mlu", "ascend", "fpga", "npu"])
    parser.add_argument("--batch-ms", type=float, default=8, help="the model's time for each batch")
    parser.add_argument("--frame-ms", type=float, default=1, help="and for each frame in it")
    parser.add_argument(
        "--latency", type=float, default=150, help="the most that is allowed, in ms"
    )
    parser.add_argument("--seconds", type=float, default=5, help="how long to simulate each case")
    parser.add_argument("--most", type=int, default=32, help="the most cameras to try")
    parser.add_argument("--output", type=Path, default=Path("out/camera_capacity.png"))
    args = parser.parse_args()

    card = Profile.named(args.profile)
    frame_bytes = SIDE * SIDE * card.aligned_channels(3) * 2
    model = Cost(args.batch_ms / 1000, args.frame_ms / 1000 / frame_bytes)
    card = replace(card, kernels={"Model": model})

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, fits = figure.subplots(), {}
    for batch_size in BATCH_SIZES:
        curve = []
        while len(curve) < args.most:
            p99 = latency(card, len(curve) + 1, batch_size, args)
            if p99 is None or p99 > args.latency:
                break
            curve.append(p99)
        fits[batch_size] = len(curve)
        label = f"batch {batch_size}: {len(curve)} cameras"
        axes.plot(range(1, len(curve) + 1), curve, marker=".", label=label)
        print(label)
    best = max(fits, key=fits.get)
    answer = f"{fits[best]} 1080p cameras fit the {card.name} profile, at batch size {best}"
    axes.axhline(args.latency, color="gray", linestyle=":", label="allowed")
    axes.set(title=answer, xlabel=f"cameras at {FPS} frames/s", ylabel="p99 latency, ms", ylim=0)
    axes.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(loc="outside right center")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output)
    print(f"{answer}; wrote {args.output}")


if __name__ == "__main__":
    main()

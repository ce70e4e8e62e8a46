"""Train a small clip classifier to tell which way a patch moves, on generated videos.

No single frame shows the direction, so the model has to learn from motion. It is tested on videos
that it has never seen, and then on the same clips played backwards, which should reverse its
answers. This needs the extra "torch", and takes under a minute on a CPU.
"""

import argparse
import tempfile
from pathlib import Path

import av
import numpy as np

from stages import Format, RandomFlip, RandomResizedCrop, Resize

# The order makes `label ^ 1` the opposite direction.
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SIDE, PATCH, LENGTH = 64, 24, 20
FRAMES, STRIDE, SIZE = 4, 2, 32
BATCH = 16


def texture(random, side):
    blocks = random.integers(0, 256, (side // 8, side // 8, 3), np.uint8)
    return blocks.repeat(8, axis=0).repeat(8, axis=1)


def write_video(path, direction, random):
    """Write a patch that slides over a still background. Both have random textures."""
    background, patch = texture(random, SIDE), texture(random, PATCH)
    velocity = np.multiply(direction, random.uniform(0.8, 1.4))
    middle = (SIDE - PATCH) / 2 + random.uniform(-5, 5, 2)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=SIDE, height=SIDE, bit_rate=400_000)
        for n in range(LENGTH):
            left, top = (middle + velocity * (n - LENGTH / 2)).round().astype(int)
            picture = background.copy()
            picture[top : top + PATCH, left : left + PATCH] = patch
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path


def write_videos(folder, count, random):
    """Return the paths of new videos, and their labels."""
    folder.mkdir()
    labels, steps = [n % len(DIRECTIONS) for n in range(count)], list(DIRECTIONS.values())
    paths = [write_video(folder / f"{n}.mp4", steps[k], random) for n, k in enumerate(labels)]
    return paths, labels


def labels_after_flips(batch):
    """A mirrored clip of "left" shows "right". Its geometry has a negative horizontal scale."""
    labels, is_mirrored = batch["label"], batch["geometry"][:, 0, 0] < 0
    return labels ^ (is_mirrored & (labels < 2))


def loaders(folder, args):
    from torch.utils.data import DataLoader

    from stages.torch import ClipDataset

    random = np.random.default_rng(args.seed)
    normalise = Format(mean=0.5, std=0.25)
    paths, labels = write_videos(folder / "train", args.videos, random)
    training = ClipDataset(
        paths,
        labels=labels,
        frames=FRAMES,
        stride=STRIDE,
        transform=RandomResizedCrop(SIZE, SIZE, scale=(0.5, 1)) | RandomFlip() | normalise,
        geometry=True,
        seed=args.seed,
    )
    paths, labels = write_videos(folder / "test", 48, random)
    held_out = ClipDataset(
        paths,
        labels=labels,
        frames=FRAMES,
        stride=STRIDE,
        clips=2,
        transform=Resize(SIZE, SIZE) | normalise,
    )
    workers = {"num_workers": args.workers, "persistent_workers": args.workers > 0}
    return DataLoader(training, BATCH, shuffle=True, **workers), DataLoader(held_out, BATCH)


def small_model():
    from torch import nn

    return nn.Sequential(
        nn.Conv3d(3, 16, (2, 3, 3), stride=(1, 2, 2)),
        nn.BatchNorm3d(16),
        nn.ReLU(),
        nn.Conv3d(16, 32, (2, 3, 3)),
        nn.BatchNorm3d(32),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(32, len(DIRECTIONS)),
    )


def train(training, held_out, epochs):
    import torch

    def predict(clips):
        # The still background drops out of the differences between frames. Time is axis 2.
        return model(clips.diff(dim=2))

    model = small_model()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, epochs * len(training))
    for epoch in range(epochs):
        training.dataset.set_epoch(epoch)
        losses = []
        for batch in training:
            labels = labels_after_flips(batch)
            loss = torch.nn.functional.cross_entropy(predict(batch["video"]), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}", flush=True)

    model.eval()
    correct, opposite = [], []
    with torch.no_grad():
        for batch in held_out:
            clips, labels = batch["video"], batch["label"]
            correct += (predict(clips).argmax(1) == labels).tolist()
            opposite += (predict(clips.flip(2)).argmax(1) == labels ^ 1).tolist()
    print(f"held-out accuracy: {np.mean(correct):.0%} (chance is {1 / len(DIRECTIONS):.0%})")
    print(f"opposite answer when played backwards: {np.mean(opposite):.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=128, help="how many to train on")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2, help="the loader's worker processes")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.videos, args.epochs) < 1 or min(args.workers, args.seed) < 0:
        parser.error(
            "--videos and --epochs must be at least 1, and --workers and --seed at least 0"
        )
    try:
        import torch
    except ImportError:
        raise SystemExit("this example needs streamkit-video's extra 'torch'") from None

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as folder:
        train(*loaders(Path(folder), args), args.epochs)


if __name__ == "__main__":
    main()

"""Races a DataLoader of augmented clips against torchcodec with torchvision, and against decord.

A clip is 16 frames at a stride of 4, randomly cropped to 224x224, flipped, and laid out as
(C, T, H, W). The peers are told the frames, the crop and the flip that ClipDataset chose, and their
batches are compared with its. Each peer first tries its settings, and races with the fastest. Each
contestant has a process of its own, and they take turns. Times are by the wall clock.
"""

import argparse
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).parents[1]))
from harness import machine, ratio, verdict
from reading import made

SIDE, FRAMES, STRIDE, BATCH = 224, 16, 4, 2
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# By the video's height: the clips in a round, for each core. Videos last 10 s, as in Kinetics.
CLIPS = {256: 8, 720: 4}
TARGET = 1.7
# Filters and chroma differ by less than this on average, in levels of 255.
MOST_DIFFERENCE = 4.0
CORES = len(os.sched_getaffinity(0))


def streamkit(job, threads, geometry=False):
    from stages import Format, RandomFlip, RandomResizedCrop
    from stages.torch import ClipDataset

    finish = Format(dtype="uint8") if job["uint8"] else Format(mean=MEAN, std=STD)
    dataset = ClipDataset(
        [job["path"]] * job["count"],
        frames=FRAMES,
        stride=STRIDE,
        transform=RandomResizedCrop(SIDE, SIDE) | RandomFlip() | finish,
        threads=threads,
        geometry=geometry,
    )
    dataset.set_epoch(0)  # The peers are given the same draws.
    return dataset


class Peer:
    """A dataset whose `cropped` gives a clip as uint8 (T, C, H, W), at its final size."""

    def __init__(self, job, threads, **settings):
        self.job, self.threads, self.settings = job, threads, settings
        self.scale = (1 / (255 * torch.tensor(STD))).view(3, 1, 1, 1)
        self.bias = (-torch.tensor(MEAN) / torch.tensor(STD)).view(3, 1, 1, 1)

    def __len__(self):
        return self.job["count"]

    def __getitem__(self, index):
        indices, box, is_flipped = self.job["clips"][index]
        clip = self.cropped(indices, *box, **self.settings).transpose(0, 1)
        clip = (clip.flip(3) if is_flipped else clip).contiguous()
        if not self.job["uint8"]:
            clip = clip.float().mul_(self.scale).add_(self.bias)
        return {"video": clip, "label": -1}


class Torchcodec(Peer):
    def cropped(self, indices, left, top, width, height, *, seek_mode, crops):
        from torchcodec.decoders import VideoDecoder
        from torchcodec.transforms import RandomCrop, Resize
        from torchvision.transforms.v2.functional import resized_crop

        transforms = []
        if crops == "while decoding":
            # Its own crop would draw a place, where the race needs the given one.
            crop = RandomCrop((height, width))
            crop._make_transform_spec = lambda _: f"crop, {height}, {width}, {left}, {top}"
            transforms = [crop, Resize((SIDE, SIDE))]
        decoder = VideoDecoder(
            self.job["path"],
            seek_mode=seek_mode,
            num_ffmpeg_threads=self.threads,
            transforms=transforms,
        )
        clip = decoder.get_frames_at(indices).data
        return clip if transforms else resized_crop(clip, top, left, height, width, [SIDE, SIDE])


class Decord(Peer):
    def cropped(self, indices, left, top, width, height, *, resizes):
        import decord

        size = {}
        if resizes == "while decoding":
            # It cannot crop, so it scales the whole picture until the crop has the final size.
            across, down = SIDE / width, SIDE / height
            wide, high = round(self.job["width"] * across), round(self.job["height"] * down)
            left, top = min(round(left * across), wide - SIDE), min(round(top * down), high - SIDE)
            size, width, height = {"width": wide, "height": high}, SIDE, SIDE
        decord.bridge.set_bridge("torch")
        reader = decord.VideoReader(self.job["path"], num_threads=self.threads, **size)
        clip = reader.get_batch(indices)[:, top : top + height, left : left + width]
        clip = clip.permute(0, 3, 1, 2)
        if size:
            return clip
        # This is the uint8 resize that torchvision calls.
        return torch.nn.functional.interpolate(clip, (SIDE, SIDE), mode="bilinear", antialias=True)


DATASETS = {"streamkit": streamkit, "torchcodec": Torchcodec, "decord": Decord}
# These are imported once, before the workers are forked.
MODULES = {
    "streamkit": ["stages.torch"],
    "torchcodec": ["torchcodec", "torchvision.transforms.v2"],
    "decord": ["decord"],
}
# A peer starts with the first choice of each list, and tries the others one list at a time.
SHARINGS = [
    {"workers": CORES, "threads": 1},
    {"workers": CORES, "threads": 2},
    {"workers": max(1, CORES // 2), "threads": 2},
]
CHOICES = {
    "streamkit": [SHARINGS[:1]],
    "torchcodec": [
        [{"crops": "while decoding"}, {"crops": "afterwards"}],
        [{"seek_mode": "approximate"}, {"seek_mode": "exact"}],
        SHARINGS,
    ],
    "decord": [[{"resizes": "afterwards"}, {"resizes": "while decoding"}], SHARINGS],
}


def warm_loader(name, job, workers, **settings):
    """Return a loader whose workers have started, and have each read a clip."""
    dataset, batches = DATASETS[name](job, **settings), [[0]] * workers
    loader = DataLoader(
        dataset, batch_sampler=batches, num_workers=workers, persistent_workers=True
    )
    list(loader)
    batches[:] = np.arange(len(dataset)).reshape(-1, BATCH).tolist()
    return loader


def serve(name):
    """Answer each order with the seconds of one pass, and save the clips if a path is given."""
    torch.set_num_threads(1)
    torch.multiprocessing.set_start_method("fork")
    for module in MODULES[name]:
        importlib.import_module(module)
    current = loader = None
    for line in sys.stdin:
        job, settings, save_to = json.loads(line)
        if current != (job, settings):
            del loader  # This ends its workers.
            current, loader = (job, settings), warm_loader(name, job, **settings)
        started = time.perf_counter()
        batches = [batch["video"] if save_to else len(batch["video"]) for batch in loader]
        seconds = time.perf_counter() - started
        if save_to:
            np.save(save_to, torch.cat(batches).numpy())
        print(seconds, flush=True)


class Contestant:
    def __init__(self, name, environment=None):
        python, variables = sys.executable, os.environ
        if environment is not None:
            python = environment / "bin" / "python"
            variables = variables | {"LD_LIBRARY_PATH": str(environment / "lib")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = subprocess.Popen([python, __file__, "--serve", name], env=variables, **pipes)
        self.name, self.settings = name, {}

    def seconds(self, job, settings=None, save_to=None):
        order = [job, settings or self.settings, save_to]
        print(json.dumps(order), file=self.process.stdin)
        return float(self.process.stdout.readline() or sys.exit(f"{self.name} failed"))

    def choose_settings(self, job, tries):
        """Keep each choice that is faster, by the best of some tries."""
        lists = CHOICES[self.name]
        self.settings = {key: value for choices in lists for key, value in choices[0].items()}
        if not tries or not (others := [each for choices in lists for each in choices[1:]]):
            return
        best = min(self.seconds(job) for _ in range(tries))
        for choice in others:
            settings = self.settings | choice
            if (seconds := min(self.seconds(job, settings) for _ in range(tries))) < best:
                best, self.settings = seconds, settings


def job_for(path, count, uint8):
    """Describe the work, with the frames, the crop and the flip of each of ClipDataset's clips."""
    from stages import Geometry, probe

    info = probe(path)
    job = {"path": str(path), "count": count, "uint8": uint8}
    clips = []
    for item in streamkit(job, threads=None, geometry=True):
        geometry = Geometry(*item["geometry"][0].tolist())
        left, top, right, bottom = map(round, geometry.to_source([0, 0, SIDE, SIDE]).tolist())
        indices = [round(time * info.fps) for time in item["times"].tolist()]
        clips.append([indices, [left, top, right - left, bottom - top], geometry.scale_x < 0])
    return job | {"clips": clips, "width": info.width, "height": info.height}


def difference(ours, theirs, name):
    """Return the mean difference in levels, or stop if the clips are not the same ones."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        sys.exit(f"{name} gave {theirs.dtype} {theirs.shape}, not {ours.dtype} {ours.shape}")
    level = 1 if ours.dtype == np.uint8 else 255 * np.reshape(STD, (3, 1, 1, 1)).astype("f")

    def apart(first, second):
        return float((abs(first.astype("f") - second) * level).mean())

    gaps = list(itertools.starmap(apart, zip(ours, theirs, strict=True)))
    if max(gaps) > 2 * MOST_DIFFERENCE or np.mean(gaps) > MOST_DIFFERENCE:
        sys.exit(f"{name} did another job: its clips differ by {np.round(gaps, 1)} levels")
    # A still camera's frames are all much alike, so what changes between them is compared too.
    motion = [np.diff(clips[..., ::4, ::4].astype("f"), axis=2) for clips in (ours, theirs)]
    if (likeness := np.corrcoef(motion[0].ravel(), motion[1].ravel())[0, 1]) < 0.9:
        sys.exit(f"{name} read other frames: its motion has a correlation of {likeness:.2f}")
    return np.mean(gaps)


def race(title, job, contestants, folder, args):
    ours, *peers = contestants
    differences = {}
    for each in contestants:
        each.choose_settings(job, args.tries)
        each.seconds(job, save_to=str(saved := folder / f"{each.name}.npy"))
        if each is not ours:
            clips = np.load(folder / "streamkit.npy", "r"), np.load(saved, "r")
            differences[each] = difference(*clips, each.name)
    rates = {each: [] for each in contestants}
    for turn in range(args.rounds):
        first = turn % len(contestants)
        for each in contestants[first:] + contestants[:first]:
            rates[each].append(job["count"] / each.seconds(job))

    print(f"\n{title}\n\n| Loader | Clips a second | Our lead | Levels apart | Settings |")
    print("|---|---|---|---|---|")
    leads = {peer: ratio(rates[ours], rates[peer]) for peer in peers}
    for each in contestants:
        compared = ("", "") if each is ours else (leads[each][1], f"{differences[each]:.2f}")
        settings = ", ".join(f"{key}: {value}" for key, value in each.settings.items())
        cells = each.name, f"{statistics.median(rates[each]):.1f}", *compared, settings
        print(f"| {' | '.join(cells)} |")
    if peers:
        lead, _ = min(leads.values())
        print(
            f"\n{lead:.2f} times the faster peer; {TARGET}: {verdict(lead >= TARGET)}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path, help="10 s or more of 1080p, with motion")
    parser.add_argument("--torchcodec", type=Path, help="an environment with it and torchvision")
    parser.add_argument("--decord", type=Path, help="an environment with it and torch")
    parser.add_argument("--clips", type=Path, help="keep the videos that are made in this folder")
    parser.add_argument("--heights", type=int, nargs="+", choices=CLIPS, default=list(CLIPS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tries", type=int, default=1, help="of each of a peer's settings")
    parser.add_argument("--batches", type=int, help="in a round")
    parser.add_argument("--uint8", action="store_true", help="leave normalising to the GPU")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    if args.video is None:
        parser.error("give a video")
    print(machine())
    contestants = [Contestant("streamkit")]
    for name in "torchcodec", "decord":
        if (environment := getattr(args, name)) is not None:
            contestants.append(Contestant(name, environment))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = args.clips or Path(scratch)
            folder.mkdir(exist_ok=True)
            for height in args.heights:
                # With a BT.601 tag, every library converts the colours by the same matrix.
                coding = f"-t 10 -an -vf fps=25,scale=-2:{height} -colorspace smpte170m"
                path = folder / f"{args.video.stem}, 10 s at {height}p.mp4"
                made(path, "-i", args.video, *coding.split(), "-c:v", "libx264")
                count = BATCH * args.batches if args.batches else CORES * CLIPS[height]
                job = job_for(path, count, args.uint8)
                race(f"{height}p H.264", job, contestants, Path(scratch), args)
    finally:
        for each in contestants:
            each.process.communicate()
    return None


if __name__ == "__main__":
    main()

"""Writing, cutting and exporting, against the ffmpeg program, torchcodec, imageio and PyAV."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
from harness import machine, peak_megabytes, race, ratio, verdict

PRESET, CRF, FRAMES, NOON = "veryfast", 23, 120, 1_772_366_400
OPTIONS = {"preset": PRESET, "crf": str(CRF)}


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-nostdin", "-y", *map(str, arguments)], check=True)
    return 1


def compare(label, works, rounds, least):
    rates = race(works, rounds)
    ours = rates.pop("ours")
    peer = max(rates, key=lambda name: statistics.median(rates[name]))
    median, text = ratio(ours, rates[peer])
    seconds = 1 / statistics.median(ours)
    goal = f"at least {least}: {verdict(median >= least)}"
    print(f"{label}: {seconds:.3f} s, {text} of {peer}'s speed; {goal}")


def report_again(args, out):
    from stages import Decode, VideoSink

    def ours(video):
        (Decode(video) | VideoSink(out / "a.mp4", options=OPTIONS, overwrite=True)).run_blocking()
        return 1

    coding = ["-c:v", "libx264", "-preset", PRESET, "-crf", CRF, "-c:a", "copy"]
    for video in args.videos:
        theirs = partial(ffmpeg, "-i", video, *coding, "-movflags", "faststart", out / "b.mp4")
        works = {"ours": partial(ours, video), "ffmpeg": theirs}
        compare(f"{video.stem}, decoded and written", works, args.rounds, 0.95)


def with_pyav(pictures, path):
    import av

    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", 25, OPTIONS)
        stream.height, stream.width = pictures.shape[1:3]
        stream.codec_context.thread_type = "AUTO"
        scaler = av.video.reformatter.VideoReformatter()
        for picture in pictures:
            frame = av.VideoFrame.from_numpy_buffer(picture, "rgb24")
            container.mux(stream.encode(scaler.reformat(frame, format="yuv420p", threads=1)))
        container.mux(stream.encode())
    return 1


def with_imageio(pictures, path):
    import imageio.v2 as imageio

    coding = ["-preset", PRESET, "-crf", str(CRF), "-movflags", "faststart"]
    imageio.mimwrite(path, pictures, fps=25, quality=None, macro_block_size=1, output_params=coding)
    return 1


def serve_torchcodec(array, path):
    """Encode the pictures once for each line of input."""
    import torch
    from torchcodec.encoders import Encoder

    pictures = torch.from_numpy(np.load(array)).permute(0, 3, 1, 2).contiguous()
    for _ in sys.stdin:
        encoder, (height, width) = Encoder(), pictures.shape[2:]
        stream = encoder.add_video(
            height=height,
            width=width,
            frame_rate=25,
            codec="libx264",
            pixel_format="yuv420p",
            crf=CRF,
            preset=PRESET,
            extra_options={"threads": "auto"},
        )
        with encoder.open_file(path):
            stream.add_frames(pictures)
        print(flush=True)


def report_arrays(args, out):
    from stages import VideoReader, VideoWriter

    def ours(pictures):
        with VideoWriter(out / "a.mp4", fps=25, options=OPTIONS, overwrite=True) as video:
            video.write(pictures)
        return 1

    def ask(child):
        print(file=child.stdin, flush=True)
        return len(child.stdout.readline())

    for video in args.videos:
        with VideoReader(video) as reader:
            np.save(out / "a.npy", pictures := reader[:FRAMES])
        command = [
            args.torchcodec / "bin/python",
            __file__,
            "--serve",
            out / "a.npy",
            out / "t.mp4",
        ]
        libraries = os.environ | {"LD_LIBRARY_PATH": str(args.torchcodec / "lib")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=libraries, **pipes) as child:
            works = {
                "ours": partial(ours, pictures),
                "PyAV": partial(with_pyav, pictures, out / "b.mp4"),
                "imageio": partial(with_imageio, pictures, out / "c.mp4"),
                "torchcodec": partial(ask, child),
            }
            compare(f"{video.stem}, {FRAMES} arrays", works, args.rounds, 1.0)


def with_sound(video, seconds, path):
    tone = ["-f", "lavfi", "-i", "sine=r=48000", "-map", "0:v", "-map", "1:a", "-c:v", "copy"]
    ffmpeg("-stream_loop", -1, "-i", video, *tone, "-t", seconds, path)
    return path


def report_cuts(args, out):
    from stages import VideoReader

    def ours(source, start, end):
        with VideoReader(source) as video:
            return int(video.cut(out / "a.mp4", start, end, overwrite=True).copied)

    for video in args.videos:
        with VideoReader(source := with_sound(video, 90, out / "long.mp4")) as reader:
            keyframes = np.array(reader.keyframes())
        for seconds in (6, 60):
            start = keyframes[keyframes >= 10][0]
            end = keyframes[keyframes >= start + seconds - 0.01][0]
            copying = [
                "-ss",
                start,
                "-to",
                end,
                "-i",
                source,
                "-c",
                "copy",
                "-movflags",
                "faststart",
            ]
            works = {
                "ours": partial(ours, source, start, end),
                "ffmpeg": partial(ffmpeg, *copying, out / "b.mp4"),
            }
            compare(f"{video.stem}, {end - start:.0f} s copied", works, args.rounds, 1.0)


def report_export(args, out):
    from stages import Demux, Recordings, SegmentSink

    minute = with_sound(args.videos[-1], 60, out / "minute.mp4")
    (Demux(minute, name="door") | SegmentSink(out / "one", seconds=99)).run_blocking()
    (file,) = (out / "one" / "door").iterdir()

    def export(name, count):
        start = NOON + 60 * (count // 2) + 30
        Recordings(out / name).export(
            "door", start, start + 60, out / "a.mp4", widen=True, overwrite=True
        )
        return 1

    works = {}
    for name, count in (("hour", 60), ("week", 7 * 24 * 60)):
        (out / name / "door").mkdir(parents=True)
        for n in range(count):
            moment = datetime.fromtimestamp(NOON + 60 * n, UTC)
            os.link(file, out / name / "door" / f"{moment:%Y-%m-%dT%H-%M-%S}.000Z.mp4")
        works[name] = partial(export, name, count)
    rates = race(
        works | {"spans": lambda: min(1, len(Recordings(out / "week").spans("door")))}, args.rounds
    )
    median, text = ratio(rates["hour"], rates["week"])
    seconds = {name: 1 / statistics.median(each) for name, each in rates.items()}
    goal = f"at most 1.5: {verdict(median <= 1.5)}"
    print(f"a minute from a week: {seconds['week']:.3f} s, {text} of that from an hour; {goal}")
    print(f"the spans of a week: {seconds['spans']:.2f} s")


def weigh(source, path, way):
    from stages import Decode, VideoReader, VideoSink, VideoWriter

    if way == "VideoSink":
        (Decode(source) | VideoSink(path, options=OPTIONS, overwrite=True)).run_blocking()
    else:
        with VideoReader(source) as reader:
            pictures, sound, seconds = reader[:25], reader.audio(0, 1), reader.info.duration
        with VideoWriter(path, fps=25, options=OPTIONS, overwrite=True) as video:
            for _ in range(round(seconds)):
                video.write(pictures)
                video.write_audio(sound, 48000)
    print(f"{peak_megabytes():.0f}")


def report_memory(args, out):
    for seconds in (30, 300):
        source = with_sound(args.videos[-1], seconds, out / "long.mp4")
        for way in ("VideoWriter", "VideoSink"):
            command = [sys.executable, __file__, "--weigh", source, out / "a.mp4", way]
            peak = int(subprocess.check_output(command))
            print(f"{way}, {seconds} s with sound: {peak} MB at the peak")


def main():
    if (helper := {"--serve": serve_torchcodec, "--weigh": weigh}.get(sys.argv[1])) is not None:
        return helper(*sys.argv[2:])
    reports = {
        "again": report_again,
        "arrays": report_arrays,
        "cuts": report_cuts,
        "export": report_export,
        "memory": report_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "videos", nargs="+", type=Path, help="H.264 MP4 files, with a small one last"
    )
    parser.add_argument("--torchcodec", type=Path, required=True, help="an environment that has it")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=reports, nargs="+", default=reports)
    args = parser.parse_args()
    print(machine())
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            reports[name](args, Path(folder))
    return None


if __name__ == "__main__":
    main()

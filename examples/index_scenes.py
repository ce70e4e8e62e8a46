"""Index a folder of videos by scene, with an embedding, a thumbnail and a transcript for each.

All times are seconds from a video's first frame. If it is stopped, even by kill -9, the same
command goes on where it was. Whisper needs the extra "export".
"""

import argparse
import io
import itertools
import json
import math
import shutil
import sys
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import onnxruntime
from curate import keep_settings, unit, videos_in, write_whole
from export_model import model_folder, plain_errors
from PIL import Image

from stages import (
    Decode,
    DecodeError,
    Infer,
    JsonLinesSink,
    Resize,
    Shots,
    VideoReader,
    preprocessing,
)
from streamkit import FlatMap, Map, Source

SAMPLE_RATE, WINDOW = 16_000, 30  # Whisper hears this many samples a second, and so many seconds.
SAMPLES = 4  # The frames of a scene that the model sees.
SILENCE = 1e-3  # Whisper makes up words for a window that is never louder than this.


def load_whisper(name):
    """Return a function that gives the (start, end, text) of each phrase in a window of sound."""
    try:
        import transformers
    except ImportError:
        sys.exit("error: Whisper needs the extra 'export'; or give --no-speech")
    transformers.logging.set_verbosity_error()
    whisper = transformers.pipeline("automatic-speech-recognition", name)

    def transcribe(samples):
        chunks = whisper(samples, return_timestamps=True)["chunks"]
        return [(*chunk["timestamp"], chunk["text"].strip()) for chunk in chunks]

    return transcribe


def speech_windows(video, name, start, transcribe):
    """Yield what is said in each window of sound, from `start` on."""
    while start < video.info.duration:
        end = min(start + WINDOW, video.info.duration)
        samples = video.audio(start, end, rate=SAMPLE_RATE, channels=1)[0]
        heard = transcribe(samples) if np.abs(samples).max(initial=0) > SILENCE else []
        phrases = [
            {"start": start + first, "end": min(start + (last or WINDOW), end), "text": text}
            for first, last, text in heard
            if text and first is not None and start + first < end
        ]
        # The window's edge may have cut its last phrase, so the next window starts with that one.
        if end < video.info.duration and phrases and phrases[-1]["start"] > start + WINDOW / 2:
            end = phrases.pop()["start"]
        yield {"source": name, "time": start, "phrases": phrases}
        start = end


def transcript(video, name, path, transcribe):
    if not path.exists():  # A sink's file gets its final name only when it is whole.
        sink = JsonLinesSink(path, resume=True)
        windows = speech_windows(video, name, sink.stopped_at().get(name, 0.0), transcribe)
        anyio.run((Source(windows) | sink).run)
    return [p for line in path.read_text().splitlines() for p in json.loads(line)["phrases"]]


def pieces_of(shot, longest, after):
    """Divide a long shot evenly. Leave out the scenes that start no later than `after`."""
    edges = np.linspace(*shot.span, max(1, math.ceil((shot.end - shot.start) / longest)) + 1)
    return [span for span in itertools.pairwise(edges.tolist()) if span[0] > after]


def embedding_of(video, start, end, prepare, infer):
    times = start + (end - start) * (np.arange(SAMPLES) + 0.5) / SAMPLES
    with (Source([video.frames_at(times, transform=prepare)]) | infer).open_blocking() as batches:
        return unit(sum(unit(next(iter(result.outputs.values()))) for result in next(batches)))


def write_thumbnail(video, time, path):
    width, height = video.info.width * video.info.pixel_aspect, video.info.height
    size = (max(1, round(side * 320 / max(width, height))) for side in (width, height))
    (picture,) = video.frames_at([time], transform=Resize(*size)).array
    Image.fromarray(picture).save(jpeg := io.BytesIO(), "JPEG")
    write_whole(path, jpeg.getvalue())


def index_video(path, name, args, embed, transcribe):
    folder = args.output / "videos" / name
    with VideoReader(path) as video:
        folder.mkdir(parents=True, exist_ok=True)
        phrases = []
        if video.info.has_audio and transcribe is not None:
            phrases = transcript(video, name, folder / "speech.jsonl", transcribe)

        def describe(scene):
            start, end = scene[0], min(scene[1], video.info.duration)
            thumbnail = folder / f"{start:010.3f}.jpg"
            write_thumbnail(video, (start + end) / 2, thumbnail)
            return {
                "source": name,
                "time": start,
                "end": end,
                "thumbnail": thumbnail.relative_to(args.output).as_posix(),
                "speech": [p for p in phrases if p["start"] < end and p["end"] > start],
                "embedding": embed(video, start, end).round(5),
            }

        # Finding the shots again costs little beside the model, and gives the same ones.
        sink = JsonLinesSink(folder / "scenes.jsonl", resume=True)
        after = sink.stopped_at().get(name, -math.inf)
        scenes = Shots() | FlatMap(partial(pieces_of, longest=args.longest, after=after))
        anyio.run((Decode(path) | scenes | Map(describe) | sink).run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched with its subfolders")
    parser.add_argument("--output", type=Path, default=Path("index"), help="a folder")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name or a folder")
    parser.add_argument("--whisper", default="openai/whisper-tiny", help="a name or a folder")
    parser.add_argument("--no-speech", action="store_true", help="make no transcript")
    parser.add_argument("--longest", type=float, default=60, help="a scene's most seconds")
    args = parser.parse_args()
    if not 0 < args.longest < math.inf:
        parser.error("--longest must be above 0")

    paths, failed = videos_in(args.folder), 0
    with plain_errors():
        model = model_folder(args.model)
        session = onnxruntime.InferenceSession(model / "model.onnx")
        embed = partial(embedding_of, prepare=preprocessing(model), infer=Infer(session))
        transcribe = None if args.no_speech else load_whisper(args.whisper)
        names = "model", "whisper", "no_speech", "longest"
        keep_settings(args.output, {name: getattr(args, name) for name in names})
        with (unfinished := args.output / "scenes.jsonl.partial").open("wb") as index:
            for path in paths:
                name = path.relative_to(args.folder).as_posix()
                finished = args.output / "videos" / name / "scenes.jsonl"
                try:
                    if not finished.exists():
                        index_video(path, name, args, embed, transcribe)
                        print(f"indexed {name!r}", flush=True)
                except DecodeError as error:
                    print(f"failed: {error}", file=sys.stderr)
                    failed += 1
                    continue
                with finished.open("rb") as rows:
                    shutil.copyfileobj(rows, index)
        whole = unfinished.replace(args.output / "scenes.jsonl")
    print(f"the scenes of {len(paths) - failed} of {len(paths)} videos are in {whole}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()

"""Index a folder of videos by scene, with an embedding, a thumbnail and a transcript for each.

All times are seconds from a video's first frame. If it is stopped, even by kill -9, the same
command goes on where it was. Whisper needs the extra "export".
"""

import argparse
import json
import math
import shutil
import sys
from pathlib import Path

import anyio
import numpy as np
import onnxruntime
from embed_videos import videos_in
from export_model import model_folder, plain_errors
from PIL import Image

from stages import Decode, DecodeError, Infer, JsonLinesSink, Resize, VideoReader, preprocessing
from streamkit import Map, Source, Transform

SAMPLE_RATE, WINDOW = 16_000, 30  # Whisper hears this many samples a second, and so many seconds.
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


def scenes(duration, change, longest):
    """Return a stage that turns embeddings into the (start, end, mean embedding) of each scene."""

    @Transform
    async def cut(batches):
        start = total = last = None
        async for batch in batches:
            for result in batch:
                time, embedding = result.info.time, unit(next(iter(result.outputs.values())))
                if start is not None and (1 - embedding @ last > change or time >= start + longest):
                    yield start, time, unit(total)
                    start = None
                start, total = (time, embedding) if start is None else (start, total + embedding)
                last = embedding
        if start is not None:
            yield start, duration, unit(total)

    return cut


def unit(vector):
    return vector.ravel().astype(float) / (np.linalg.norm(vector) or 1)


def write_thumbnail(video, time, path):
    width, height = video.info.width * video.info.pixel_aspect, video.info.height
    size = (max(1, round(side * 320 / max(width, height))) for side in (width, height))
    (picture,) = video.frames_at([time], transform=Resize(*size)).array
    Image.fromarray(picture).save(partial := path.with_suffix(".partial"), "JPEG")
    partial.replace(path)


def index_video(path, name, args, embed, transcribe):
    folder = args.output / "videos" / name
    with VideoReader(path) as video:
        folder.mkdir(parents=True, exist_ok=True)
        phrases = []
        if video.info.has_audio and transcribe is not None:
            phrases = transcript(video, name, folder / "speech.jsonl", transcribe)

        def describe(scene):
            start, end, embedding = scene
            thumbnail = folder / f"{start:010.3f}.jpg"
            write_thumbnail(video, (start + end) / 2, thumbnail)
            return {
                "source": name,
                "time": start,
                "end": end,
                "thumbnail": thumbnail.relative_to(args.output).as_posix(),
                "speech": [p for p in phrases if p["start"] < end and p["end"] > start],
                "embedding": embedding.round(5),
            }

        # Sampling starts again at the tick of the last stored scene, which the sink passes over.
        sink = JsonLinesSink(folder / "scenes.jsonl", resume=True)
        start = resumed_tick(sink.stopped_at().get(name, 0.0), args.fps)
        cut = scenes(video.info.duration, args.change, args.longest)
        anyio.run(
            (Decode(path, fps=args.fps, start=start) | embed | cut | Map(describe) | sink).run
        )


def resumed_tick(time, fps):
    """Return the tick that took the frame at `time`, which may be up to 2 ms before it."""
    return math.floor((time + 0.002) * fps) / fps


def keep_settings(args):
    """Scenes that were cut with other settings could not be continued."""
    names = "model", "whisper", "no_speech", "fps", "change", "longest"
    settings, path = {name: getattr(args, name) for name in names}, args.output / "settings.json"
    if not path.exists():
        args.output.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(settings))
        path.with_suffix(".partial").replace(path)
    elif json.loads(path.read_bytes()) != settings:
        sys.exit(f"error: {str(args.output)!r} was begun with other settings: {path.read_text()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched with its subfolders")
    parser.add_argument("--output", type=Path, default=Path("index"), help="a folder")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name or a folder")
    parser.add_argument("--whisper", default="openai/whisper-tiny", help="a name or a folder")
    parser.add_argument("--no-speech", action="store_true", help="make no transcript")
    parser.add_argument("--fps", type=float, default=2, help="look at this many frames a second")
    parser.add_argument("--change", type=float, default=0.4, help="the cosine distance of a cut")
    parser.add_argument("--longest", type=float, default=60, help="a scene's most seconds")
    args = parser.parse_args()
    if not all(0 < value < math.inf for value in (args.fps, args.change, args.longest)):
        parser.error("--fps, --change and --longest must be above 0")

    paths, failed = videos_in(args.folder), 0
    with plain_errors():
        model = model_folder(args.model)
        session = onnxruntime.InferenceSession(model / "model.onnx")
        embed = preprocessing(model, batch_size=4) | Infer(session)
        transcribe = None if args.no_speech else load_whisper(args.whisper)
        keep_settings(args)
        with (partial := args.output / "scenes.jsonl.partial").open("wb") as index:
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
        whole = partial.replace(args.output / "scenes.jsonl")
    print(f"the scenes of {len(paths) - failed} of {len(paths)} videos are in {whole}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()

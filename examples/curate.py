"""Turn a folder of raw video into a training set, on Ray. It needs the extra "ray".

Each video is split into shots. Those that are short, dark, blurred, still or a near-duplicate are
dropped. The rest are cut with their sound into WebDataset shards, with a Parquet index and a page
that shows them all. If it is stopped, even by kill -9, the same command goes on where it was.

It joins the cluster that RAY_ADDRESS names, and otherwise starts one on this machine. On a cluster,
both folders must be on storage that every node has at the same path.
"""

import argparse
import base64
import bisect
import collections
import hashlib
import html
import io
import itertools
import json
import logging
import math
import shutil
import sys
import tarfile
import threading
import uuid
from functools import partial
from pathlib import Path

import filelock
import numpy as np
from export_model import model_folder, plain_errors
from PIL import Image
from tqdm import tqdm

from stages import Decode, Format, Infer, Resize, Shots, VideoReader, preprocessing
from streamkit import Fork, Map, Reduce, Reduced, StreamkitError, Transform

SUFFIXES = {".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".ts", ".webm", ".wmv"}
SAMPLES_A_SECOND = 2
SCORES = "brightness", "sharpness", "motion"
# A smaller, coarser copy of a shot keeps a cosine of 0.999 in its pixels, but DINOv2 sees the lost
# detail and gives it 0.85 to 0.99. Unrelated shots stay under 0.7 by either measure.
ALIKE_BY_MODEL, ALIKE_BY_PIXELS = 0.9, 0.97


def videos_in(folder):
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not (videos := sorted(path for path in paths if not path.is_dir())):
        sys.exit(f"error: there are no videos in {str(folder)!r}")
    return videos


def write_whole(path, data):
    """The file gets its name only when it is whole."""
    (unfinished := path.with_suffix(".partial")).write_bytes(data)
    unfinished.replace(path)


def keep_settings(output, settings):
    """Work that was begun with other settings could not be continued."""
    output.mkdir(parents=True, exist_ok=True)
    if not (path := output / "settings.json").exists():
        write_whole(path, json.dumps(settings).encode())
    elif json.loads(path.read_bytes()) != settings:
        sys.exit(f"error: {str(output)!r} was begun with other settings: {path.read_text()}")


def unit(vector):
    return vector.ravel().astype(float) / (np.linalg.norm(vector) or 1)


# Step 1: each video is decoded once, for its shots, their scores, embeddings and thumbnails.


def shot_stages(model, longest):
    """Return stages that give one result for a video: its shots, as JSON."""
    small = Resize(160, 90, fit="letterbox", batch_size=8) | Format(dtype="uint8")
    looks = Fork(small) if model is None else Fork(small, model)
    return Fork(
        Shots() | Reduce(append, []), Transform(sampled) | looks | Reduce(add_samples, [])
    ) | Map(partial(describe_shots, longest))


async def append(shots, shot):
    shots.append(shot)
    return shots


async def sampled(frames):
    tick = None
    async for frame in frames:
        if tick != (tick := math.floor(frame.info.time * SAMPLES_A_SECOND)):
            yield frame


def add_samples(samples, batches):
    """With no model, a tiny copy of the picture stands in for its embedding."""
    pictures, *results = batches
    for n, info in enumerate(pictures.infos):
        image = Image.fromarray(pictures.array[n])
        image.save(jpeg := io.BytesIO(), "JPEG")
        if results:
            embedding = next(iter(results[0].outputs.values()))[n]
        else:
            embedding = (tiny := np.asarray(image.reduce(10), float)) - tiny.mean()
        samples.append((info.time, unit(embedding).astype(np.float32), jpeg.getvalue()))
    return samples


def describe_shots(longest, pair):
    shots, samples = pair
    if shots.error is not None:
        return []  # `read_videos` gives the video a row of its own.
    times, rows = [time for time, _, _ in samples.value], []
    for shot in shots.value:
        pieces = max(1, math.ceil((shot.end - shot.start) / longest))
        for start, end in itertools.pairwise(np.linspace(*shot.span, pieces + 1).tolist()):
            row = {"start": start, "end": end} | {name: getattr(shot, name) for name in SCORES}
            if own := samples.value[
                bisect.bisect_left(times, start) : bisect.bisect_left(times, end)
            ]:
                row["embedding"] = unit(sum(each for _, each, _ in own)).round(5).tolist()
                row["thumbnail"] = base64.b64encode(own[len(own) // 2][2]).decode()
            rows.append(row)
    return Reduced(shots.source, json.dumps(rows))


def find_shots(names, stages, args):
    """Store the shots of each video that has none yet. Return a row for each that has an error."""
    from stages.ray import read_videos

    keys = {hashlib.sha1(ascii(name).encode()).hexdigest()[:16]: name for name in names}
    work = args.output / "work"
    to_do = [key for key in keys if not (work / f"{key}.json").exists()]
    videos, failures = [Decode(args.folder / keys[key], name=key) for key in to_do], []
    with tqdm(desc="videos", total=len(keys), initial=len(keys) - len(to_do)) as progress:
        # A task for each video lets each be stored as soon as it is done.
        rows = read_videos(videos, stages, override_num_blocks=len(videos)).iter_rows()
        for row in rows if videos else ():
            key, name = row["source"], keys[row["source"]]
            if row["error"] is None:
                shots = json.loads(row["value"])
                for n, shot in enumerate(shots):
                    shot |= {"key": f"{key}-{n:05}", "source": name}
                    if "thumbnail" in shot:
                        jpeg = base64.b64decode(shot.pop("thumbnail"))
                        (args.output / "thumbnails" / f"{shot['key']}.jpg").write_bytes(jpeg)
                write_whole(work / f"{key}.json", json.dumps(shots).encode())
                progress.update()
            elif (work / f"{key}.json").exists():
                # It has shots but has lost frames, as a recording does that begins inside a GOP.
                # No later run reads it again, so this row is stored too.
                error = row["error"].replace(key, name)
                loss = {"source": name, "dropped": "incomplete", "error": error}
                write_whole(work / f"{key}.loss", json.dumps(loss).encode())
            else:
                failures.append({"source": name, "dropped": "failed", "error": row["error"]})
                progress.update()
    return failures + [json.loads(path.read_bytes()) for path in sorted(work.glob("*.loss"))]


def stored_shots(output):
    shots = []
    for path in (output / "work").glob("*.json"):
        for shot in json.loads(path.read_bytes()):
            if "embedding" in shot:
                shot["embedding"] = np.array(shot["embedding"], np.float32)
            shots.append(shot)
    return sorted(shots, key=lambda shot: (shot["source"], shot["start"]))


# Step 2: the choice.


def fault_of(shot, args):
    faults = {
        "short": shot["end"] - shot["start"] < args.shortest - 1e-6 or "embedding" not in shot,
        "dark": shot["brightness"] < args.brightness,
        "bright": shot["brightness"] > 1 - args.brightness,
        "blurred": shot["sharpness"] < args.sharpness,
        "still": shot["motion"] < args.motion,
    }
    return next((name for name, has_it in faults.items() if has_it), None)


def drop_duplicates(shots, similarity):
    """Keep each shot that is like no earlier one that was kept."""
    embeddings = np.array([shot["embedding"] for shot in shots])
    is_kept = np.zeros(len(shots), bool)
    for first in range(0, len(shots), 256):
        cosines = embeddings[first : first + 256] @ embeddings[: first + 256].T
        for n, row in enumerate(cosines, first):
            twins = np.flatnonzero((row >= similarity) & is_kept[: len(row)])
            if len(twins) and "shard" not in shots[n]:
                shots[n] |= {"dropped": "duplicate", "duplicate_of": shots[twins[0]]["key"]}
            else:
                is_kept[n] = True


# Step 3: the shards. What they hold is the only record of what has been cut.


def cut_shots(args, errors, task):
    for shot in json.loads(task["shots"]):
        try:
            start, end, mp4 = shot["start"], shot["end"], io.BytesIO()
            trim = min(args.trim, max(0, end - start - args.shortest) / 2)
            with VideoReader(args.folder / shot["source"], threads=1) as video:
                cut = video.cut(mp4, start, end, trim=trim, format="mp4")
        except (StreamkitError, IndexError) as error:
            (errors / shot["key"]).write_text(json.dumps(f"{type(error).__name__}: {error}"))
        else:
            facts = shot | {
                name: getattr(cut, name) for name in ("start", "end", "frames", "copied")
            }
            yield {"__key__": shot["key"], "mp4": mp4.getvalue(), "json": json.dumps(facts)}


def keys_in(shard):
    """Return none unless the file has been written to its end."""
    try:
        with tarfile.open(shard, "r:") as tar:
            keys = {Path(name).stem for name in tar.getnames()}
            tar.fileobj.seek(tar.offset)
            return keys if tar.fileobj.read(1024) == bytes(1024) else set()
    except tarfile.TarError:
        return set()


def collect_shards(folder, output):
    """Move the whole shards from `folder` to their place, and return how many shots they have."""
    count = 0
    for shard in folder.rglob("*.tar"):
        if keys := keys_in(shard):
            shard.replace(output / "shards" / shard.name)
            count += len(keys)
    return count


def note_shards(shots, output):
    by_key = {shot["key"]: shot for shot in shots}
    for shard in (output / "shards").glob("*.tar"):
        for key in keys_in(shard) & by_key.keys():
            by_key[key]["shard"] = shard.name


def write_shards(shots, args):
    import ray.data

    # No later run looks here for new files, since a worker may outlive a run that was killed.
    (scratch := args.output / "cutting" / uuid.uuid4().hex).mkdir(parents=True)
    ends = np.cumsum([shot["end"] - shot["start"] for shot in shots])
    seconds = min(args.shard_seconds, ends[-1] / 8)  # A small job still keeps several cores busy.
    groups = collections.defaultdict(list)
    for shot, end in zip(shots, ends, strict=True):
        facts = {name: shot[name] for name in ("key", "source", "start", "end", *SCORES)}
        groups[math.ceil(end / seconds - 1e-9)].append(facts)
    tasks = [{"shots": json.dumps(group)} for group in groups.values()]
    samples = ray.data.from_items(tasks, override_num_blocks=len(tasks))
    samples = samples.flat_map(partial(cut_shots, args, scratch))

    def watch():
        while not is_done.wait(0.5):
            progress.update(collect_shards(scratch, args.output))

    is_done, watcher = threading.Event(), threading.Thread(target=watch)
    with tqdm(desc="shots", total=len(shots)) as progress:
        watcher.start()
        try:
            samples.write_webdataset(str(scratch), encoder=None)
        finally:
            is_done.set()
            watcher.join()
        progress.update(collect_shards(scratch, args.output))
    for shot in shots:
        if (error := scratch / shot["key"]).exists():
            shot |= {"dropped": "failed", "error": json.loads(error.read_bytes())}


# Step 4: the index and the page.


def write_index(rows, output):
    import pyarrow as pa
    import ray.data

    texts = dict.fromkeys(
        ["key", "source", "shard", "dropped", "duplicate_of", "error"], pa.string()
    )
    numbers = dict.fromkeys(["start", "end", *SCORES], pa.float64())
    schema = pa.schema(texts | numbers | {"embedding": pa.list_(pa.float32())})
    table = pa.Table.from_pylist(rows, schema)
    ray.data.from_arrow(table).write_parquet(str(scratch := output / "cutting" / "index"))
    shutil.rmtree(output / "index", ignore_errors=True)
    scratch.replace(output / "index")


def write_page(groups, output):
    parts = [
        '<!doctype html><meta charset="utf-8"><title>Shots</title><style>',
        "body{font:14px sans-serif} figure{display:inline-block;width:160px;margin:6px;"
        "vertical-align:top;overflow-wrap:anywhere} :target{outline:3px solid orange}</style>",
    ]
    for title, rows in groups.items():
        parts.append(f"<h2>{title}: {len(rows)}</h2>")
        for row in rows:
            lines = [html.escape(row[name]) for name in ("source", "error") if name in row]
            if "key" in row:
                lines.append(f"{row['start']:.2f} to {row['end']:.2f} s")
                lines += [f"{name} {row[name]:.3f}" for name in SCORES]
            if "duplicate_of" in row:
                lines.append(f'<a href="#{row["duplicate_of"]}">like this one</a>')
            parts.append(f'<figure id="{row["key"]}">' if "key" in row else "<figure>")
            if "embedding" in row:
                size = 'width="160" height="90" loading="lazy" alt=""'
                parts.append(f'<img src="thumbnails/{row["key"]}.jpg" {size}>')
            parts.append(f"<figcaption>{'<br>'.join(lines)}</figcaption></figure>")
    write_whole(output / "index.html", "\n".join(parts).encode())


def curate(paths, model, args):
    output = args.output
    for name in ("work", "thumbnails", "shards"):
        (output / name).mkdir(exist_ok=True)
    collect_shards(output / "cutting", output)
    shutil.rmtree(output / "cutting", ignore_errors=True)

    names = [path.relative_to(args.folder).as_posix() for path in paths]
    failures = find_shots(names, shot_stages(model, args.longest), args)
    shots = stored_shots(output)
    note_shards(shots, output)
    for shot in shots:
        shot["dropped"] = fault_of(shot, args)
    # What an earlier run has cut comes first, so that a video which was added since gives way.
    good = sorted((shot for shot in shots if not shot["dropped"]), key=lambda s: "shard" not in s)
    drop_duplicates(good, args.similarity)
    if to_cut := [shot for shot in good if not shot["dropped"] and "shard" not in shot]:
        write_shards(to_cut, args)
        note_shards(to_cut, output)

    groups = collections.defaultdict(list, kept=[])
    for row in failures + shots:
        # A file's name may be any bytes, and Arrow and the page take only UTF-8.
        row["source"] = row["source"].encode(errors="backslashreplace").decode()
        if "error" in row:
            row["error"] = row["error"].encode(errors="backslashreplace").decode()
            print(f"{row['dropped']}: {row['source']!r}: {row['error']!r}", file=sys.stderr)
        groups[row["dropped"] or "kept"].append(row)
    write_index(failures + shots, output)
    write_page(groups, output)
    shutil.rmtree(output / "cutting", ignore_errors=True)
    counts = ", ".join(f"{len(rows)} {title}" for title, rows in groups.items())
    print(f"{counts}; see {output / 'index.html'}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="searched with its subfolders")
    parser.add_argument("--output", type=Path, default=Path("curated"), help="a folder")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name or a folder")
    parser.add_argument("--no-model", action="store_true", help="find duplicates by their pixels")
    limits = {
        "shortest": (2.0, "drop a shot of fewer seconds"),
        "longest": (60.0, "divide a shot of more seconds"),
        "brightness": (0.06, "drop a shot that is nearer than this to black or white"),
        "sharpness": (0.01, "drop a shot with less"),
        "motion": (0.005, "drop a shot with less"),
        "trim": (0.5, "give up these seconds at each end of a shot, if it can then be copied"),
        "shard-seconds": (600.0, "the video in a shard"),
    }
    for name, (default, text) in limits.items():
        parser.add_argument(f"--{name}", type=float, default=default, help=f"{text} ({default:g})")
    parser.add_argument(
        "--similarity",
        type=float,
        help="drop a shot whose cosine with a kept one is this or more "
        f"({ALIKE_BY_MODEL}, or {ALIKE_BY_PIXELS} with no model)",
    )
    args = parser.parse_args()
    if args.similarity is None:
        args.similarity = ALIKE_BY_PIXELS if args.no_model else ALIKE_BY_MODEL
    settings = {name: value for name, value in vars(args).items() if not isinstance(value, Path)}
    if not all(0 <= value < math.inf for value in settings.values() if isinstance(value, float)):
        parser.error("the limits must be numbers of 0 or more")
    if min(args.longest, args.shard_seconds) < 1:
        parser.error("--longest and --shard-seconds must be at least 1")
    args.folder, args.output = args.folder.absolute(), args.output.absolute()

    paths = videos_in(args.folder)
    try:
        import ray.data

        import stages.ray  # noqa: F401
    except ImportError:
        sys.exit("error: this needs the extra 'ray'")
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    with plain_errors():
        model = None
        if not args.no_model:
            folder = model_folder(args.model)
            # As bytes, the model travels to the nodes with the stages.
            model = preprocessing(folder, batch_size=8) | Infer(
                (folder / "model.onnx").read_bytes()
            )
        keep_settings(args.output, settings)
        with filelock.FileLock(args.output / "lock", timeout=0):
            curate(paths, model, args)


if __name__ == "__main__":
    main()

"""Embed the frames of a folder of videos into Parquet, on Ray. It needs the extra "ray".

It joins the cluster that RAY_ADDRESS names, and otherwise starts one on this machine. On a cluster,
both folders must be on storage that every node has at the same path.
"""

import argparse
import sys
from pathlib import Path

from export_model import model_folder, plain_errors

from stages import Decode, Infer, preprocessing

SUFFIXES = {".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".ts", ".webm", ".wmv"}


def videos_in(folder):
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not (videos := sorted(path for path in paths if not path.is_dir())):
        sys.exit(f"error: there are no videos in {str(folder)!r}")
    return videos


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched with its subfolders")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name or a folder")
    parser.add_argument("--output", type=Path, default=Path("embeddings"), help="a new folder")
    parser.add_argument("--fps", type=float, default=1, help="sample at this rate")
    parser.add_argument("--part-seconds", type=float, default=600, help="split longer videos")
    args = parser.parse_args()

    paths = videos_in(args.folder)
    if args.output.exists():
        sys.exit(f"error: {str(args.output)!r} exists")
    try:
        from stages.ray import read_videos
    except ImportError as error:
        sys.exit(f"error: {error}")
    import pyarrow.dataset

    with plain_errors():
        folder = model_folder(args.model)
        # As bytes, the model travels to the nodes with the stages.
        embed = preprocessing(folder, batch_size=8) | Infer((folder / "model.onnx").read_bytes())
        videos = [Decode(path, fps=args.fps) for path in paths]
        dataset = read_videos(videos, embed, part_seconds=args.part_seconds)
        dataset.write_parquet(str(args.output.absolute()))

    written = pyarrow.dataset.dataset(args.output)
    failed = pyarrow.dataset.field("error").is_valid()
    for row in written.to_table(["source", "error"], failed).to_pylist():
        print(f"failed: {row['source']!r}: {row['error']!r}")
    print(f"{written.count_rows(~failed)} frames of {len(paths)} videos are in {args.output}")


if __name__ == "__main__":
    main()

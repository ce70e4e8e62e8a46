"""Export a Hugging Face model to ONNX, once, and print the folder that holds it.

The other examples call this for their --model. A folder is used as it is, if it has model.onnx,
config.json, and preprocessor_config.json or processor_config.json.
Exporting needs the extra "export".
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from stages import Frame, preprocessing
from streamkit import Source, StreamkitError

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "streamkit", "models")


def model_folder(name):
    if Path(name, "model.onnx").exists():
        return Path(name)
    whole_name = os.path.abspath(name) if Path(name).is_dir() else name
    folder = CACHE / whole_name.replace(":" + os.sep, "/").replace(os.sep, "/").replace("/", "--")
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            Path(scratch, "model").mkdir()
            export(name, Path(scratch, "model"))
            Path(scratch, "model").rename(folder)
    return folder


def labels_of(folder):
    names = json.loads((folder / "config.json").read_bytes())["id2label"]
    return {int(number): name for number, name in names.items()}


def prepared_shape(folder):
    """Return the (C, H, W) that the folder's preprocessing makes of a frame."""
    frame = Frame(np.zeros((16, 16), np.uint8), np.zeros((8, 16), np.uint8))
    with (Source([frame]) | preprocessing(folder)).open_blocking() as batches:
        return next(batches).shape[1:]


def export(name, folder):
    try:
        import torch
        import transformers
    except ImportError:
        sys.exit(
            f"{name!r} is not a folder with model.onnx, and exporting needs the extra 'export'"
        )
    print(f"exporting {name} to ONNX", file=sys.stderr)
    config = transformers.AutoConfig.from_pretrained(name)
    architecture = "".join(config.architectures or ())
    detects = architecture.endswith("ObjectDetection")
    if detects:
        kind, outputs = (
            "AutoModelForObjectDetection",
            {"logits": "logits", "pred_boxes": "pred_boxes"},
        )
    elif "ImageClassification" in architecture:
        kind, outputs = "AutoModelForImageClassification", {"logits": "logits"}
    else:
        kind, outputs = "AutoModel", {"embedding": "pooler_output"}
    model = getattr(transformers, kind).from_pretrained(name, attn_implementation="eager")
    config.to_json_file(folder / "config.json", use_diff=False)
    for file in ("processor_config.json", "preprocessor_config.json"):
        with suppress(OSError):  # A model needs only one of them.
            shutil.copy(transformers.utils.cached_file(name, file) or Path(name, file), folder)

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, pixels):
            results = self.model(pixel_values=pixels)
            return tuple(results[output] for output in outputs.values())

    free = {"pixels": {0: "batch", 2: "height", 3: "width"} if detects else {0: "batch"}}
    shape = (3, 224, 224) if detects else prepared_shape(folder)
    torch.onnx.export(
        Plain().eval(),
        (torch.zeros(2, *shape),),
        folder / "model.onnx",
        input_names=["pixels"],
        output_names=list(outputs),
        dynamic_axes=free | {output: {0: "batch"} for output in outputs},
        dynamo=False,
    )


@contextmanager
def plain_errors():
    """End with a message, not a traceback, on bad input."""
    try:
        yield
    except (StreamkitError, OSError) as error:
        sys.exit("\n  ".join([f"error: {error}", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name such as microsoft/resnet-50, or a folder")
    with plain_errors():
        print(model_folder(parser.parse_args().model))

"""Export the detectors of Ultralytics and transformers with random weights, with their answers.

Run it in an environment of its own, since Ultralytics is under the AGPL:

    pip install ultralytics onnx onnxruntime transformers timm
    python scripts/export_detectors.py build/detectors

`tests/stages/detect/test_real_layouts.py` then compares `Detect` with each library's own reading of
the same outputs, if the variable DETECTORS names the folder. Nothing is downloaded.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
WIDTH, HEIGHT, KEPT = 160, 128, 12
ULTRALYTICS = ["yolov5n", "yolov10n", "rtdetr-l"]
ULTRALYTICS += [f"yolo{n}n{task}" for n in ("v8", "26") for task in ("", "-seg", "-pose", "-obb")]
PICTURE = np.random.default_rng(0).integers(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
PICTURE = PICTURE.repeat(8, 0).repeat(8, 1)


def as_tensor(picture):
    return torch.from_numpy(picture).permute(2, 0, 1)[None].contiguous() / 255


def enliven(model, picture):
    """With the usual start, the signal dies out and every box has one score."""
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum, layer.eps = 1, 1e-3
            layer.weight.data.fill_(0.3)  # At 1, a deep random network is chaotic.
        elif isinstance(layer, torch.nn.Conv2d | torch.nn.Linear) and layer.bias is not None:
            layer.reset_parameters()
            layer.weight.data *= 4
            if isinstance(layer, torch.nn.Conv2d) and len(layer.bias) == 4:
                layer.bias.data += 2  # A box's sides must not be negative.
    pictures = torch.cat([as_tensor(picture), torch.rand(3, 3, *picture.shape[:2])])
    with torch.no_grad():
        model.train()(pictures)
    return model.eval()


def from_ultralytics(folder, name, **how):
    import ultralytics

    kind = ultralytics.RTDETR if "detr" in name else ultralytics.YOLO
    picture = PICTURE[:, :HEIGHT].repeat(2, 0).repeat(2, 1) if "detr" in name else PICTURE
    model, size = kind(f"{name}.yaml"), picture.shape[:2]
    enliven(model.model.eval(), picture)
    label = (
        name
        + "-plain" * (not how)
        + "".join(f"-{key}" if value else f"-no-{key}" for key, value in how.items())
    )
    made = model.export(format="onnx", imgsz=size, simplify=False, **how)
    shutil.move(made, path := folder / f"{label}.onnx")
    reader = ultralytics.YOLO(path, task=model.task)
    (found,) = reader.predict(
        picture[..., ::-1].copy(), imgsz=size, conf=0.01, iou=0.45, max_det=KEPT
    )
    boxes = found.boxes if found.obb is None else found.obb
    answers = {"boxes": boxes.xyxy, "scores": boxes.conf, "class_ids": boxes.cls}
    if found.obb is not None:
        answers["corners"] = boxes.xyxyxyxy
    if found.masks is not None:
        answers["masks"] = found.masks.data
    if found.keypoints is not None:
        answers["keypoints"] = found.keypoints.data
    np.savez(
        folder / label, picture=picture, **{key: value.numpy() for key, value in answers.items()}
    )


def from_transformers(folder, name, config, processor):
    import transformers

    model = enliven(getattr(transformers, name)(config).eval(), PICTURE)
    names = ["logits", "pred_boxes", *["pred_masks"] * name.endswith("Segmentation")]

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, pixels):
            results = self.model(pixel_values=pixels)
            return tuple(results[each] for each in names)

    path, pixels = folder / f"{name}.onnx", as_tensor(PICTURE)
    torch.onnx.export(
        Plain().eval(), (pixels,), path, output_names=names, input_names=["x"], dynamo=False
    )
    arrays = onnxruntime.InferenceSession(path).run(names, {"x": pixels.numpy()})
    outputs = type("Outputs", (), dict(zip(names, map(torch.from_numpy, arrays), strict=True)))
    (found,) = processor.post_process_object_detection(outputs, 0.01, [(HEIGHT, WIDTH)])
    answers = {"boxes": found["boxes"], "scores": found["scores"], "class_ids": found["labels"]}
    if "pred_masks" in names:
        answers["masks"] = (
            torch.nn.functional.interpolate(outputs.pred_masks, (HEIGHT, WIDTH), mode="bilinear")[0]
            > 0
        )
    order = found["scores"].argsort(descending=True, stable=True)[:KEPT]
    answers = {key: value[order].numpy() for key, value in answers.items()}
    np.savez(folder / name, picture=PICTURE, classes=config.num_labels, **answers)


def main():
    import transformers as tf

    (folder := Path(sys.argv[1]).absolute()).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    for name in ULTRALYTICS:
        from_ultralytics(folder, name)
        if name.startswith("yolo26"):
            from_ultralytics(folder, name, nms=False)
        elif name.startswith("yolov8"):
            from_ultralytics(folder, name, nms=True)
    small = {"num_labels": 5, "num_queries": 20, "encoder_layers": 1, "decoder_layers": 1}
    stages = [f"stage{n}" for n in range(1, 5)]
    resnet = tf.ResNetConfig(depths=[1] * 4, out_features=stages)
    detr = tf.DetrConfig(backbone_config=resnet, init_std=0.2, init_xavier_std=1.0, **small)
    for name in ("DetrForObjectDetection", "DetrForSegmentation"):
        from_transformers(folder, name, detr, tf.DetrImageProcessor())
    rt_detr = tf.RTDetrConfig(**small)
    from_transformers(folder, "RTDetrForObjectDetection", rt_detr, tf.RTDetrImageProcessor())


if __name__ == "__main__":
    main()

"""What a model saw in a frame: a classifier's labels, or a detector's tracked and counted boxes."""

import io
import json
from collections import Counter
from dataclasses import dataclass, replace

from classify_video import classifier
from detect_objects import annotated, detector, new_tracker
from PIL import Image

from stages import FrameInfo
from streamkit import Map, PerSource, Unbatch

PICTURE_WIDTH = 320


@dataclass(frozen=True)
class Sighting:
    info: FrameInfo
    labels: list[dict]  # a label and a score for each likely class, or for each object
    summary: str
    boxes: object = None  # a detector's, as supervision has them
    crossings: dict | None = None
    has_new_object: bool = False

    def as_json(self):
        fields = {"time": self.info.time, "labels": self.labels, "summary": self.summary}
        return fields if self.crossings is None else fields | {"crossings": self.crossings}

    def as_jpeg(self):
        image, data = Image.fromarray(self.info.frame.to_rgb()), io.BytesIO()
        image = image.reduce(factor := max(1, image.width // PICTURE_WIDTH))
        if self.boxes is not None:
            middle = image.width // 2
            image.paste("yellow", (middle - 1, 0, middle + 1, image.height))
            pairs = zip(self.boxes["class_name"], self.boxes.tracker_id, strict=True)
            names = [name if number < 0 else f"{name} {number}" for name, number in pairs]
            image = annotated(image, replace(self.boxes, xyxy=self.boxes.xyxy / factor), names)
        image.save(data, "JPEG")
        return data.getvalue()


def sightings(folder, size, threshold):
    """Return the stages from frames to a `Sighting` of each, for an exported model."""
    config = json.loads((folder / "config.json").read_bytes())
    if "".join(config.get("architectures") or ()).endswith("ObjectDetection"):
        new_tracker()  # If the extra is missing, this says so before the server starts.
        tracking = PerSource(lambda name: Map(Follower()).configure(name="track"))
        return detector(folder, size, threshold) | tracking
    return classifier(folder, batch_size=4, batch_timeout=0.02) | Unbatch() | Map(classified)


def classified(row):
    summary = ", ".join(f"{each['score']:.0%} {each['label']}" for each in row["labels"])
    return Sighting(row["frame"], row["labels"], summary)


class Follower:
    """Tracks one camera's objects, and counts those that cross the middle of its picture."""

    def __init__(self):
        import supervision as sv

        self.tracker, self.newest_id = new_tracker(), -1
        # The line is on a picture of 1 by 1, so it stays in the middle if the size changes.
        self.line = sv.LineZone(sv.Point(0.5, 1), sv.Point(0.5, 0), [sv.Position.CENTER])

    def __call__(self, found):
        info, objects = found.info, found.to_supervision()
        boxes = self.tracker.update(objects, timestamp=info.time)
        boxes.data.setdefault("class_name", objects["class_name"][:0])  # An empty result has none.
        tracked = boxes[boxes.tracker_id >= 0]
        self.line.trigger(replace(tracked, xyxy=tracked.xyxy / ((info.width, info.height) * 2)))
        known, self.newest_id = self.newest_id, boxes.tracker_id.max(initial=self.newest_id)
        pairs = zip(found.labels, found.scores.tolist(), strict=True)
        counts = ", ".join(f"{name}: {n}" for name, n in Counter(found.labels).most_common())
        return Sighting(
            info,
            labels=[{"label": label, "score": round(score, 4)} for label, score in pairs],
            summary=counts or "Nothing in view",
            boxes=boxes,
            crossings={"left": self.line.in_count, "right": self.line.out_count},
            has_new_object=self.newest_id > known,
        )

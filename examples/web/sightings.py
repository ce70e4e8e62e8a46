"""What a model saw in a frame: a classifier's labels, or a detector's tracked and counted boxes."""

import io
import json
from collections import Counter
from dataclasses import dataclass, replace

from classify_video import classifier
from detect_objects import annotated, detector, new_tracker
from PIL import Image, ImageDraw

from stages import FrameInfo
from streamkit import Map, PerSource, Unbatch

SMALL_WIDTH, LARGE_WIDTH = 320, 1280
PIXELS_FOR_A_LABEL = 64  # of the picture's width. More labels than that would hide it.
MIDDLE = 0.5, 1, 0.5, 0  # The counting line goes from x, y to x, y, as shares of the picture.


@dataclass(frozen=True)
class Sighting:
    info: FrameInfo
    labels: list[dict]  # a label and a score for each likely class, or for each object
    summary: str
    boxes: object = None  # a detector's, as supervision has them
    crossings: dict | None = None
    has_new_object: bool = False
    line: tuple = MIDDLE

    def as_json(self):
        fields = {"time": self.info.time, "labels": self.labels, "summary": self.summary}
        return fields if self.crossings is None else fields | {"crossings": self.crossings}

    def as_jpeg(self, large=False):
        image, data = Image.fromarray(self.info.frame.to_rgb()), io.BytesIO()
        image = image.reduce(
            factor := max(1, image.width // (LARGE_WIDTH if large else SMALL_WIDTH))
        )
        if self.boxes is not None:
            ends = [share * side for share, side in zip(self.line, image.size * 2, strict=True)]
            ImageDraw.Draw(image).line(ends, "yellow", 2)
            pairs = zip(self.boxes["class_name"], self.boxes.tracker_id, strict=True)
            names = [name if number < 0 else f"{name} {number}" for name, number in pairs]
            names = names if len(names) * PIXELS_FOR_A_LABEL <= image.width else None
            image = annotated(image, replace(self.boxes, xyxy=self.boxes.xyxy / factor), names)
        image.save(data, "JPEG")
        return data.getvalue()


def sightings(folder, size, threshold, classes=None, line=MIDDLE):
    """Return the stages from frames to a `Sighting` of each, for an exported model."""
    config = json.loads((folder / "config.json").read_bytes())
    if "".join(config.get("architectures") or ()).endswith("ObjectDetection"):
        new_tracker()  # If the extra is missing, this says so before the server starts.
        tracking = PerSource(lambda name: Map(Follower(line)).configure(name="track"))
        return detector(folder, size, threshold, classes) | tracking
    return classifier(folder, batch_size=4, batch_timeout=0.02) | Unbatch() | Map(classified)


def classified(row):
    summary = ", ".join(f"{each['score']:.0%} {each['label']}" for each in row["labels"])
    return Sighting(row["frame"], row["labels"], summary)


class Follower:
    """Tracks one camera's objects, and counts those that cross a line."""

    def __init__(self, line=MIDDLE):
        import supervision as sv

        self.tracker, self.newest_id = new_tracker(), -1
        # The line is on a picture of 1 by 1, so it stays in its place if the size changes.
        self.ends = x1, y1, x2, y2 = tuple(line)
        self.line = sv.LineZone(sv.Point(x1, y1), sv.Point(x2, y2), [sv.Position.CENTER])
        # These are the ways of those that cross it from its right to its left, and back.
        ways = ("left", "right") if abs(y2 - y1) >= abs(x2 - x1) else ("up", "down")
        self.ways = ways if (y2 < y1 if "left" in ways else x2 > x1) else ways[::-1]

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
            crossings=dict(zip(self.ways, (self.line.in_count, self.line.out_count), strict=True)),
            line=self.ends,
            has_new_object=self.newest_id > known,
        )

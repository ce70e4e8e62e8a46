"""A folder of recordings or of clips, as the page needs it. Every call blocks."""

import contextlib
import hashlib
import tempfile
import threading
from pathlib import Path

from stages import Recordings, SourceNotFoundError

EXPORTS_KEPT = 4


class Library:
    def __init__(self, folder, scratch):
        self.folder, self._recordings = folder, Recordings(folder)
        self._exports, self._exporting = Path(tempfile.mkdtemp(dir=scratch)), threading.Lock()

    def spans(self):
        """Return each unbroken stretch of each camera, oldest first. They outlast a restart."""
        found = []
        with contextlib.suppress(SourceNotFoundError):  # Nothing has been recorded yet.
            for camera in self._recordings.sources():
                found += ({"camera": camera} | s._asdict() for s in self._recordings.spans(camera))
        return sorted(found, key=lambda span: span["start"])

    def export(self, camera, start, end):
        """Return the path of a video of this range. A player asks for it in several requests."""
        name = hashlib.sha1(ascii((camera, start, end)).encode()).hexdigest()
        with self._exporting:
            if not (path := self._exports / f"{name}.mp4").exists():
                older = sorted(self._exports.glob("*.mp4"), key=lambda each: each.stat().st_mtime)
                for each in older[: 1 - EXPORTS_KEPT]:
                    each.unlink()
                self._recordings.export(camera, start, end, path, widen=True)
        return path

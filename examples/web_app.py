"""A web app with a pipeline in its lifespan: cameras, boxes, counts, recordings and uploads.

It listens on loopback, and opens only the sources on its command line. Files are played at their
own pace, again and again. With none, it draws its own. A detector needs the extra "track"; with a
classifier, the app shows labels. Browsers fetch the latest state, so a slow one holds nothing up.
"""

import argparse
import contextlib
import gc
import json
import math
import signal
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import anyio
import prometheus_client
import uvicorn
from export_model import model_folder, plain_errors
from fastapi import FastAPI, HTTPException, Query, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from web.cameras import Cameras
from web.library import Library
from web.sightings import MIDDLE, sightings
from web.stand_ins import write_stand_ins
from web.upload import MOST_UPLOAD_BYTES, MOST_UPLOADS, Upload

from stages import SourceNotFoundError
from streamkit import ArgumentError, ClosedError
from streamkit.prometheus import Collector

STATIC = Path(__file__).parent / "web" / "static"
LONGEST_VIDEO = 3600
Seconds = Annotated[float, Query(ge=0)]


def make_app(sources, stages, fps, libraries):
    cameras, slots = Cameras(sources, stages, fps, **libraries), anyio.Semaphore(MOST_UPLOADS)
    registry = prometheus_client.CollectorRegistry()

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with cameras.running():
            registry.register(Collector({"cameras": cameras.run}))
            yield

    def camera(number):
        if not 0 <= number < len(cameras.all):
            raise HTTPException(404, "The operator has allowed no such camera.")
        return cameras.all[number]

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    # With this, and with changes only by PUT and DELETE, no other site's page can drive it.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.get("/")
    async def page():
        return FileResponse(STATIC / "page.html")

    @app.get("/health")
    async def health():
        return "ok"

    @app.get("/metrics")
    async def metrics():
        return Response(prometheus_client.generate_latest(registry), media_type="text/plain")

    @app.get("/state")
    async def state():
        body = cameras.as_json() | {"upload_limit": MOST_UPLOAD_BYTES}
        return Response(json.dumps(body), media_type="application/json")

    @app.put("/cameras/{number}", status_code=204)
    async def start(number: int):
        try:
            await cameras.start(camera(number))
        except ClosedError:
            raise HTTPException(409, "The pipeline has stopped.") from None

    @app.delete("/cameras/{number}", status_code=204)
    async def stop(number: int):
        await cameras.stop(camera(number))

    @app.get("/cameras/{number}/picture")
    async def picture(number: int, large: bool = False):
        if (sighting := camera(number).latest) is None:
            raise HTTPException(404, "The camera has given no frame.")
        data = await anyio.to_thread.run_sync(sighting.as_jpeg, large)
        headers = {"cache-control": "no-store", "x-time": str(sighting.info.time)}
        return Response(data, media_type="image/jpeg", headers=headers)

    @app.put("/cameras/{number}/clip", status_code=202)
    async def save_clip(number: int, time: Seconds = math.inf):
        if not cameras.save_clip(camera(number), time):
            raise HTTPException(409, "The camera has given nothing to save.")

    @app.get("/recordings")
    def spans():
        return Response(json.dumps(libraries["recordings"].spans()), media_type="application/json")

    @app.get("/video/{kind}")
    def video(
        kind: Literal["clips", "recordings"],
        camera: str,
        start: Seconds,
        end: Seconds,
        download: bool = False,
    ):
        if not start < end <= start + LONGEST_VIDEO:
            raise HTTPException(422, f"Choose a range of up to {LONGEST_VIDEO // 60} minutes.")
        try:
            path = libraries[kind].export(camera, start, end)
        except (IndexError, SourceNotFoundError, ArgumentError):
            raise HTTPException(404, "Nothing is kept of that time.") from None
        name = f"{datetime.fromtimestamp(start):%Y-%m-%d %H.%M.%S}.mp4" if download else None
        return FileResponse(path, filename=name)

    @app.put("/upload")
    async def upload():
        if not slots.value:
            raise HTTPException(503, "Other uploads are being read. Try again in a moment.")
        return Upload(stages, slots)

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="a file or a camera's URL")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a name or a folder")
    parser.add_argument("--fps", type=float, default=4, help="the most to take of each camera")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 360), metavar=("W", "H"))
    parser.add_argument("--threshold", type=float, default=0.8)
    parser.add_argument("--clips", help="a folder to keep clips in; otherwise they go at the end")
    parser.add_argument("--recordings", help="likewise, for the newest 2 GB of all the video")
    parser.add_argument("--classes", nargs="+", help="detect only these labels")
    ends, text = ("X1", "Y1", "X2", "Y2"), "count what crosses this; as shares of the picture"
    parser.add_argument("--line", type=float, nargs=4, default=MIDDLE, metavar=ends, help=text)
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    if args.line[:2] == args.line[2:]:
        parser.error("--line needs two different points")

    # uvicorn sends the signal again once it has stopped, which would leave the temporary folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with plain_errors(), tempfile.TemporaryDirectory() as scratch:
        sources = args.sources or write_stand_ins(Path(scratch))
        stages = sightings(
            model_folder(args.model), args.size, args.threshold, args.classes, args.line
        )
        libraries = {
            kind: Library(getattr(args, kind) or Path(scratch, kind), scratch)
            for kind in ("clips", "recordings")
        }
        app = make_app(sources, stages, args.fps, libraries)
        # A full collection holds up every request while it walks all that has been imported.
        gc.freeze()
        print(f"http://127.0.0.1:{args.port}", flush=True)
        uvicorn.run(
            app, host="127.0.0.1", port=args.port, log_level="warning", timeout_graceful_shutdown=1
        )


if __name__ == "__main__":
    main()

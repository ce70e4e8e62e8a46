"""A web app with a pipeline in its lifespan: cameras, live results, statistics and uploads.

It listens on loopback, and opens only the sources on its command line. Files are played at their
own pace, again and again. With none, it generates four. Browsers fetch the latest state, so a slow
one holds nothing up.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import io
import json
import tempfile
from pathlib import Path

import anyio
import prometheus_client
import uvicorn
from classify_video import classifier
from export_model import model_folder, plain_errors
from fastapi import FastAPI, HTTPException, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse
from PIL import Image
from video_to_tensors import generate

from stages import CallbackSink, Decode
from streamkit import Merge, StreamkitError
from streamkit.prometheus import Collector

MOST_UPLOADS, MOST_UPLOAD_BYTES, PATIENCE = 2, 500_000_000, 30


class Upload(Response):
    """Stores the request's video, then sends a line of JSON for each result, until the client goes.

    A browser reads no answer while it is sending, which is why the video is stored first.
    """

    def __init__(self, stages, slots):
        super().__init__()
        self.stages, self.slots = stages, slots

    async def __call__(self, scope, receive, send):
        async def send_line(record, more=True):
            with anyio.fail_after(PATIENCE):  # a client that stops reading gives up its slot
                line = f"{json.dumps(record)}\n".encode()
                await send({"type": "http.response.body", "body": line, "more_body": more})

        async def answer(file):
            headers = [(b"content-type", b"application/x-ndjson")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            with contextlib.suppress(TimeoutError):
                try:
                    async with (Decode(file, name="upload", fps=1) | self.stages).open() as run:
                        async for rows in run:
                            for row in rows:
                                await send_line(
                                    {"time": row["frame"].time, "labels": row["labels"]}
                                )
                    await send_line({"done": True}, more=False)
                except StreamkitError as error:
                    await send_line({"error": str(error)}, more=False)
            tasks.cancel_scope.cancel()

        async with self.slots:
            with tempfile.TemporaryFile() as file:
                if await self.store(file, receive):
                    async with anyio.create_task_group() as tasks:
                        tasks.start_soon(answer, file)
                        await receive()  # nothing more can come, but that the client has gone
                        tasks.cancel_scope.cancel()
                else:
                    await Response("the upload is too large or too slow", 413)(scope, receive, send)

    async def store(self, file, receive):
        with contextlib.suppress(TimeoutError):
            while file.tell() <= MOST_UPLOAD_BYTES:
                with anyio.fail_after(PATIENCE):
                    message = await receive()
                await anyio.to_thread.run_sync(file.write, message.get("body", b""))
                if not message.get("more_body"):
                    file.seek(0)
                    return message["type"] == "http.request"
        return False


def jpeg(frame):
    image, data = Image.fromarray(frame.to_rgb()), io.BytesIO()
    image.reduce(max(1, frame.width // 384)).save(data, "JPEG")
    return data.getvalue()


def make_app(sources, folder, fps):
    cameras = [
        Decode(
            source, fps=fps, keep_frame=True, live=True, loop=Path(source).is_file(), reconnect=True
        )
        for source in sources
    ]
    stages = classifier(folder, batch_size=4, batch_timeout=0.02)
    running, latest, problems, runs = {}, {}, {}, {}  # by a camera's number, and by its run's name
    slots, changing = anyio.Semaphore(MOST_UPLOADS), anyio.Lock()
    registry = prometheus_client.CollectorRegistry()

    async def keep(rows):
        latest.update((r["frame"].source, r) for r in rows if r["frame"].source in running.values())

    async def watch(run):
        async for event in run.events():
            if event.kind in ("connected", "disconnected", "failed"):
                problems[event.source] = None if event.kind == "connected" else event.message

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with (Merge(on_error="skip") | stages | CallbackSink(keep)).open() as run:
            runs["cameras"] = run
            registry.register(Collector(runs))
            watcher = asyncio.create_task(watch(run))
            yield
        await watcher

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    # With this, and with changes only by PUT and DELETE, no other site's page can drive it.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.get("/")
    async def page():
        return FileResponse(Path(__file__).with_suffix(".html"))

    @app.get("/health")
    async def health():
        return "ok"

    @app.get("/metrics")
    async def metrics():
        return Response(prometheus_client.generate_latest(registry), media_type="text/plain")

    @app.get("/state")
    async def state():
        stats, rows = runs["cameras"].stats(), []
        for number, camera in enumerate(cameras):
            name = running.get(number)
            row = {"name": camera.name, "running": name is not None, "problem": problems.get(name)}
            if result := latest.get(name):
                row |= {"time": result["frame"].time, "labels": result["labels"]}
            rows.append(row)
        now = stats.stages[-len(running) - 6 :]  # sources that have left come before these
        body = {
            "cameras": rows,
            "stages": list(map(dataclasses.asdict, now)),
            "bottleneck": stats.bottleneck,
        }
        return Response(json.dumps(body), media_type="application/json")

    @app.put("/cameras/{number}", status_code=204)
    async def add(number: int):
        if not 0 <= number < len(cameras):
            raise HTTPException(404, "the operator has allowed no such source")
        async with changing:
            if number not in running:
                running[number] = await runs["cameras"].add_source(cameras[number])

    @app.delete("/cameras/{number}", status_code=204)
    async def remove(number: int):
        async with changing:
            if (name := running.pop(number, None)) is not None:
                latest.pop(name, None)
                problems.pop(name, None)
                with contextlib.suppress(ValueError):  # it has failed, and left by itself
                    await runs["cameras"].remove_source(name)

    @app.get("/cameras/{number}/picture")
    async def picture(number: int):
        if (result := latest.get(running.get(number))) is None:
            raise HTTPException(404, "it has given no frame")
        data = await anyio.to_thread.run_sync(jpeg, result["frame"].frame)
        return Response(data, media_type="image/jpeg", headers={"cache-control": "no-store"})

    @app.put("/upload")
    async def upload():
        if not slots.value:
            raise HTTPException(503, "other uploads are being read; try again")
        return Upload(stages, slots)

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="a file or a camera's URL")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--fps", type=float, default=4, help="what to take of each camera")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    with plain_errors(), tempfile.TemporaryDirectory() as clips:
        sources = args.sources or [generate(Path(clips, f"{n}.mp4"), 64 * n) for n in range(4)]
        app = make_app(sources, model_folder(args.model), args.fps)
        print(f"http://127.0.0.1:{args.port}", flush=True)
        uvicorn.run(
            app, host="127.0.0.1", port=args.port, log_level="warning", timeout_graceful_shutdown=1
        )


if __name__ == "__main__":
    main()

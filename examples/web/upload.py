"""Runs the model on an uploaded video, and streams the results back."""

import asyncio
import contextlib
import json
import tempfile

import anyio
from fastapi import Response
from fastapi.responses import JSONResponse

from stages import Decode
from streamkit import StreamkitError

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
                    async with (Decode(file, name="the upload", fps=1) | self.stages).open() as run:
                        async for sighting in run:
                            await send_line(sighting.as_json())
                    await send_line({"done": True}, more=False)
                except StreamkitError as error:
                    # What follows a semicolon is advice for a programmer.
                    await send_line({"error": str(error).partition("; ")[0]}, more=False)
            tasks.cancel_scope.cancel()

        async with self.slots:
            # The server cancels the requests that are left when it stops, and would log that.
            with tempfile.TemporaryFile() as file, contextlib.suppress(asyncio.CancelledError):
                if await self.store(file, receive):
                    async with anyio.create_task_group() as tasks:
                        tasks.start_soon(answer, file)
                        await receive()  # nothing more can come, but that the client has gone
                        tasks.cancel_scope.cancel()
                else:
                    refusal = JSONResponse({"detail": "It is too large, or came too slowly."}, 413)
                    await refusal(scope, receive, send)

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

"""Carries an async stream of bytes from the event loop to the thread that decodes it."""

from collections.abc import AsyncGenerator
from typing import Any

from stages.media.io._upload import Upload
from streamkit import DeviceQueue, InputError

_CHUNK = 1 << 16


async def pump(owner: str, source: Any, upload: Upload, queue: DeviceQueue) -> None:
    """Put all of `source` into `upload`. While that is full, wait on a thread of `queue`."""

    async def put(chunk: object) -> None:
        if not isinstance(chunk, bytes | bytearray | memoryview):
            raise InputError(f"{owner}: its stream must give bytes, not {type(chunk).__name__}")
        if not upload.put(bytes(chunk)):
            await queue.run(upload.wait_for_room)

    try:
        if hasattr(source, "read"):
            while chunk := await source.read(_CHUNK):
                await put(chunk)
        else:
            chunks = aiter(source)
            try:
                async for chunk in chunks:
                    await put(chunk)
            finally:
                if isinstance(chunks, AsyncGenerator):
                    await chunks.aclose()
    except Exception as error:
        upload.end(error)
    finally:
        upload.end()

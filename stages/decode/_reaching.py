"""What `Decode` and `Demux` both do to name a source and to reach its bytes."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Never

from stages.decode._background import background
from stages.media.io._access import Access
from stages.media.io._options import OpenOptions
from stages.media.io._source import GivenSource
from stages.media.io._upload import Upload
from streamkit import DeviceQueue, InputError, StageContext

_CHUNK = 1 << 16


@asynccontextmanager
async def reaching(
    source: GivenSource, options: OpenOptions, context: StageContext[Never, Any]
) -> AsyncIterator[Access]:
    """Give one run's way to `source`. The bytes of an async stream are carried to it meanwhile."""
    source.claim()
    access = Access(source, options, lambda: context.stopping, partial(context.report, "damaged"))
    context.queue.defer(access.close)
    if (upload := access.upload) is None:
        yield access
        return
    async with context.device.queue(context.name, kernels=False) as waiting:
        try:
            async with background() as start:
                start(lambda: pump(options.owner, source.given, upload, waiting))
                yield access
        finally:
            upload.end()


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

"""What `Decode` and `Demux` both do to name a source and to reach its bytes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Never

from stages.decode._background import background
from stages.decode._upload import pump
from stages.media.io._access import Access
from stages.media.io._options import OpenOptions
from stages.media.io._source import Source
from streamkit import StageContext


@asynccontextmanager
async def reaching(
    source: Source, options: OpenOptions, context: StageContext[Never, Any]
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

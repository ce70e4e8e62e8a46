"""The patterns of docs/cameras/apps.md, on a real server."""

import asyncio
import contextlib
import itertools
import socket

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from streamkit import Batcher, ClosedError, Inlet, Map, Source, Unbatch
from tests.support.docs import definitions_of
from tests.support.parts import then_silent, until


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextlib.asynccontextmanager
async def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await task


@contextlib.asynccontextmanager
async def requesting(port, path):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n".encode())
    await reader.readuntil(b"\r\n\r\n")
    try:
        yield reader
    finally:
        writer.transport.abort()


async def test_handlers_share_a_pipeline_in_the_lifespan_and_outlive_its_failure():
    runs = []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        model = Map(lambda batch: [60 // n for n in batch])
        async with (Inlet() | Batcher(4, timeout=0.01) | model | Unbatch()).open() as run:
            runs.append(run)
            yield {"run": run}

    async def divide(request):
        try:
            return PlainTextResponse(str(await request.state.run.call(request.path_params["n"])))
        except (ZeroDivisionError, ClosedError) as error:
            return PlainTextResponse(type(error).__name__)

    async def get(n):
        async with requesting(port, f"/{n}") as body:
            return (await body.read()).decode()

    async with serving(Starlette(routes=[Route("/{n:int}", divide)], lifespan=lifespan)) as port:
        assert await asyncio.gather(*map(get, range(6))) == [
            "ZeroDivisionError",
            "60",
            "30",
            "20",
            "15",
            "12",
        ]
        await runs[0].send(0)  # nobody is waiting for this one, so it fails the run
        with pytest.raises(ZeroDivisionError):
            await runs[0].wait()
        assert await get(1) == "ClosedError"


@pytest.mark.parametrize("flow", ["silent", "flooding"])
async def test_a_streamed_run_ends_when_the_client_leaves(flow):
    closed = []

    async def items():
        lines = itertools.repeat("x" * 9999) if flow == "flooding" else ["x"]
        try:
            async for line in then_silent(lines):
                yield line
        finally:
            closed.append(True)

    response = definitions_of("docs/cameras/apps.md", "class RunResponse")["RunResponse"]

    async def stream(request):
        return response(Source(items))

    async with serving(Starlette(routes=[Route("/", stream)])) as port:
        async with requesting(port, "/") as body:
            await body.readuntil(b"x")
        await until(lambda: closed)

"""Latency, depth and memory; traces, reports, the progress bar and Prometheus."""

import html
import html.parser
import itertools
import json
import re
import sys
import threading

import anyio
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stages import CallbackSink, Decode, Format, Infer, Resize
from streamkit import Buffer, Device, Fork, Inlet, Map, Source, Trace, UsageError
from streamkit.observe._stats import printable
from streamkit.prometheus import Collector
from tests.support.clocks import virtual, virtual_device
from tests.support.media import noise_frame, write_clip
from tests.support.parts import delay, same, ticking, until

NASTY = '<img src=x onerror="alert(1)">&\n\udcff'
SHOWN = '<img src=x onerror="alert(1)">&\\n\\udcff'


@virtual
async def test_latency_percentiles_include_the_wait_on_the_input():
    async def uneven(n):
        await anyio.sleep(2 if n % 50 == 49 else 0.5 if n % 10 == 9 else 0.1)

    stats = await (Source(ticking(range(1000), 5)) | Map(uneven)).run(virtual_device())
    row = stats["Map(uneven)"]
    assert (row.latency_p50, row.latency_p95, row.latency_p99) == pytest.approx(
        (0.1, 0.5, 2), rel=0.05
    )
    assert stats["Source"].latency_p50 is None
    behind = (await (Source(range(1000)) | delay(1)).run(virtual_device()))["Map(slow)"]
    assert (behind.latency_p50, behind.peak_queue_depth) == (pytest.approx(17, rel=0.07), 16)


@virtual
async def test_depth_is_live():
    async with (Inlet() | Buffer(40) | delay(10)).open(virtual_device()) as run:
        for n in range(30):
            await run.send(n)
        await anyio.sleep(1)
        assert run.stats()["Map(slow)"].queue_depth == 29
        await anyio.sleep(95)
        assert run.stats()["Map(slow)"].queue_depth == 20
    row = run.stats()["Map(slow)"]
    assert (row.queue_depth, row.peak_queue_depth, row.inputs) == (0, 29, ("Buffer",))


@pytest.mark.parametrize("profile", ["host", "mlu"])
async def test_memory_is_counted_for_the_stage_that_allocated_it(profile):
    pipeline = Source([noise_frame(64, 64)] * 3) | Resize(32, 32) | Format()
    async with pipeline.open(Device(profile)) as run:
        kept = [batch async for batch in run]
        stats = run.stats()
        assert stats["Format"].memory == (3 * kept[0].array.nbytes if profile == "host" else 0)
        del kept
        assert run.stats()["Format"].memory == 0
    assert stats["Format"].peak_memory >= 32 * 32 * 12
    assert stats["Resize"].peak_memory >= 32 * 48
    assert stats["Source"].peak_memory == 0


@pytest.mark.parametrize("slow", ["Source", "Map(before)", "Infer", "CallbackSink"])
async def test_a_slow_blocking_stage_is_named_among_the_real_ones(slow):
    def step(name, item):
        threading.Event().wait(0.03 * (name == slow))
        return item

    def before(frame):
        return step("Map(before)", frame)

    pipeline = Source(step("Source", noise_frame(16, 16)) for _ in range(10)) | Map(before)
    pipeline |= Resize(8, 8) | Format() | Infer(lambda array: step("Infer", array))
    stats = await (pipeline | CallbackSink(lambda batch: step("CallbackSink", batch))).run()
    assert stats.bottleneck == slow


async def test_a_stage_that_waits_for_the_models_cores_is_not_blamed():
    model = Infer(lambda array: threading.Event().wait(0.03) or array, threads=2)
    pipeline = Source([noise_frame(16, 16)] * 20) | Resize(512, 512) | Format() | model
    stats = await pipeline.run(Device(threads=2))
    assert stats.bottleneck == "Infer"
    assert stats["Format"].busy < stats["Format"].blocked


async def test_an_endless_run_keeps_bounded_records():
    trace = Trace(limit=50)
    async with (Source(range(30_000)) | Map(same)).open(trace=trace) as run:
        latencies = run._graph.in_flow_order()[1].ledger.latencies
        most = max([len(latencies.timed) async for _ in run])
    assert (most <= 17, len(latencies.buckets) < 200, len(trace._spans)) == (True, True, 50)
    assert latencies.buckets.total() > 25_000


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href", "onerror"} & {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


async def test_a_trace_has_a_track_for_each_queue_and_the_report_keeps_names_as_text(tmp_path):
    def napping(batch):
        threading.Event().wait(0.005)

    trace, source = Trace(), Decode(write_clip(tmp_path / "a.mp4", 24), name=NASTY)
    with pytest.raises(UsageError, match="recorded nothing"):
        trace.save(tmp_path / "t.json")
    pipeline = source | Fork(Resize(8, 8, batch_size=4) | Format(), Map(napping, concurrency=3))
    stats = await pipeline.run(trace=trace)
    trace.save(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = {
        name: [e for e in events if e["ph"] == "X" and e["tid"] == t] for t, name in tracks.items()
    }
    assert {f"Decode({SHOWN}): queue 2", "Resize: queue 1", "Map(napping): queue 2", "Fork"} < {
        *spans
    }
    assert 1 <= len(spans["Format: queue 1"]) <= 6  # Batches that wait share a launch.
    naps = [
        e["dur"] for name, each in spans.items() if name.startswith("Map(napping):") for e in each
    ]
    assert (len(naps), min(naps) >= 4999) == (24, True)
    for each in spans.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(each))

    trace.save_report(tmp_path / "r.html")
    report = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert report.tags.count("path") == sum(len(stage.inputs) for stage in stats.stages) == 7
    assert (report.tags.count("svg"), "script" in report.tags) == (2, False)
    for page in (report, Page(stats._repr_html_())):
        assert f"Decode({SHOWN})" in page.texts
        assert page.tags.count("tr") == 1 + len(stats.stages)
    (marked,) = re.findall(r"<tr style=.*?<code>(.*?)</code>", stats._repr_html_())
    assert html.unescape(marked) == printable(stats.bottleneck)
    assert "fused" in report.texts
    with pytest.raises(UsageError, match="records one run"):
        await pipeline.run(trace=trace)


async def test_the_progress_bar(capsys, monkeypatch):
    source = Source(ticking(range(5), 0.05)).configure(name="a\x1b[2J")
    stats = await source.run(progress=5)
    shown = capsys.readouterr().err
    assert ("5/5" in shown, "a\\x1b[2J" in shown, "\x1b[2J" in shown) == (True, True, False)
    assert stats["consumer"].consumed == 5
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="extra 'progress'"):
        await Source([1]).run(progress=True)


async def test_prometheus_reads_a_live_run_from_any_thread():
    def scrape():
        families = text_string_to_metric_families(
            prometheus_client.generate_latest(registry).decode()
        )
        return {
            (s.name, *sorted(s.labels.values())): s.value
            for family in families
            for s in family.samples
        }

    registry, runs, scraped = prometheus_client.CollectorRegistry(), {}, []
    registry.register(Collector(runs))
    async with (Inlet() | Map(same).configure(name=NASTY)).open() as runs["p"]:
        await runs["p"].call(1)
        assert scrape()["streamkit_frames_total", SHOWN, "Inlet", "consumed", "p"] == 1
        await runs["p"].call(2)
        thread = threading.Thread(target=lambda: scraped.append(scrape()))
        thread.start()
        await until(lambda: scraped)
        thread.join()
    assert scraped[0]["streamkit_frames_total", SHOWN, "Inlet", "consumed", "p"] == 2
    assert scraped[0]["streamkit_latency_seconds", "99", SHOWN, "Inlet", "p"] > 0

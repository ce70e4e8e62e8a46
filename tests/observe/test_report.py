"""The report says how the run ended, and its timeline agrees with its table."""

import contextlib
import json
import re
import threading
from collections import Counter
from xml.etree import ElementTree

import anyio
import pytest

from streamkit import Device, Map, Merge, Source, Stage, Trace
from streamkit.observe._report import _BAR, _COLOURS, _COLUMNS, _WORDS
from tests.support.clocks import virtual, virtual_device
from tests.support.parts import delay, ticking


def page_of(trace, folder):
    trace.save_report(folder / "report.html")
    return (folder / "report.html").read_text(encoding="utf-8")


def outcome_of(page):
    return re.search(r'<p id="outcome" class="(\w+)">(.*?)</p>', page).groups()


def painted_shares(page, name):
    """Return the share of a stage's row that each state's colour covers."""
    timeline = ElementTree.fromstring(re.search('<svg id="timeline".*?</svg>', page)[0])
    (row,) = (row for row in timeline.iter("g") if row.find("text").text == name)
    states, shares = {colour: state for state, colour in _COLOURS.items()}, Counter()
    for bar in row.iter("rect"):
        area = int(bar.get("width")) * int(bar.get("height"))
        shares[states[bar.get("fill")]] += area / (_BAR * _COLUMNS)
    return shares


class TakesACore(Stage):
    def __init__(self, seconds):
        self.seconds = seconds

    async def work(self, context):
        async def call(item):
            await context.queue.run(threading.Event().wait, self.seconds, threads=1)

        await context.map(call)


async def test_a_wait_for_the_thread_budget_is_blocked_in_the_trace_and_the_timeline(tmp_path):
    quick, slow = TakesACore(0).configure(name="quick"), TakesACore(0.02).configure(name="slow")
    trace = Trace()
    stats = await (Source(range(8)) | quick | slow).run(Device(threads=1), trace=trace)
    row = stats["quick"]
    assert row.blocked > 0.05
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    spans = [e for e in events if e["ph"] == "X"]
    painted = painted_shares(page_of(trace, tmp_path), "quick")
    for state in ("busy", "blocked"):
        traced = sum(e["dur"] for e in spans if (e["tid"], e["name"]) == (tracks["quick"], state))
        assert traced / 1e6 == pytest.approx(getattr(row, state), abs=0.002)
        assert painted[state] == pytest.approx(getattr(row, state) / stats.elapsed, abs=0.05)


@virtual
async def test_short_turns_and_idle_calls_are_painted_by_their_share(tmp_path):
    async def one_of_four(item):
        await anyio.sleep(0.8)

    trace = Trace()
    pipeline = Source(ticking(range(1400), 1)) | delay(0.3) | Map(one_of_four, concurrency=4)
    await pipeline.run(virtual_device(), trace=trace)
    page = page_of(trace, tmp_path)
    for name, busy in (("Map(slow)", 0.3), ("Map(one_of_four)", 0.2)):
        expected = {"busy": busy, "starved": 1 - busy}
        assert painted_shares(page, name) == pytest.approx(expected, abs=0.02)


def fussy(n):
    if n % 2:
        raise ValueError(f"<b>{n}</b> is odd")


async def test_a_failed_run_says_so_with_its_error_as_text(tmp_path):
    trace = Trace()
    with pytest.raises(ValueError, match="odd"):
        await (Source(range(4)) | Map(fussy)).run(trace=trace)
    page = page_of(trace, tmp_path)
    verdict, summary = outcome_of(page)
    assert verdict == "failed"
    assert summary.startswith("The run failed: ValueError: &lt;b&gt;1&lt;/b&gt; is odd")
    assert ("Map(fussy)" in summary, "<b>1" in page) == (True, False)
    assert page.count('stroke-width="3"') == 1


async def test_errors_that_were_skipped_are_listed(tmp_path):
    trace = Trace()
    await (Source(range(100)) | Map(fussy).configure(on_error="skip")).run(trace=trace)
    page = page_of(trace, tmp_path)
    assert "errors: 50; frames that failed: 50" in outcome_of(page)[1]
    assert ("The last 20 of 50 errors" in page, page.count("is odd")) == (True, 20)
    trace = Trace()
    await Merge(Source(map(fussy, [1])), Source([0]), on_error="skip").run(trace=trace)
    assert "not all went well (errors: 1;" in outcome_of(page_of(trace, tmp_path))[1]


@pytest.mark.parametrize(
    ("way", "verdict", "words"),
    [
        ("finish", "finished", "no error"),
        ("drain", "finished", "no error"),
        ("leave", "warning", "stopped before its end"),
        ("raise", "failed", "KeyError"),
    ],
)
async def test_each_way_of_ending(way, verdict, words, tmp_path):
    trace = Trace()
    source = Source(range(3) if way == "finish" else ticking(range(3), 1000))
    with contextlib.suppress(KeyError):
        async with source.open(trace=trace) as run:
            assert "still open" in outcome_of(page_of(trace, tmp_path))[1]
            if way == "raise":
                raise KeyError("mine")
            if way == "drain":
                await run.drain()
            if way != "leave":
                [item async for item in run]
    found, summary = outcome_of(page_of(trace, tmp_path))
    assert (found, words in summary) == (verdict, True)


async def test_every_word_and_colour_is_explained_and_a_cut_trace_says_so(tmp_path):
    whole, cut = Trace(), Trace(limit=5)
    for trace in (whole, cut):
        stats = await (Source(range(20)) | Map(fussy).configure(on_error="skip")).run(trace=trace)
    page = page_of(whole, tmp_path)
    assert set(stats._rows()[0]) <= {word for words in _WORDS for word in words.split(", ")}
    for term in (*_WORDS, *(f"■</span> {state}" for state in _COLOURS)):
        assert f"{term}</dt><dd>" in page
    assert ["its limit" in text for text in (page, page_of(cut, tmp_path))] == [False, True]

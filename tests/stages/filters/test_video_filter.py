"""`VideoFilter`, against the ffmpeg program."""

import functools
import pickle
from dataclasses import replace

import anyio
import numpy as np
import pytest

from stages import Decode, Format, Frame, FrameInfo, Resize, VideoFilter
from streamkit import ArgumentError, InputError, Map, Merge, Source
from tests.support.media import ffmpeg, noise_frame, number_of, write_clip
from tests.support.parts import assert_balanced, then_failing, then_silent
from tests.support.planes import HLG, write_noise


def frames(count, size=(32, 16), source="a", start=0):
    """Return frames of noise, ten to a second."""
    width, height = size
    return [
        noise_frame(
            *size,
            seed=n,
            info=FrameInfo(source=source, index=n, time=n / 10, width=width, height=height),
        )
        for n in range(start, start + count)
    ]


@functools.cache
def by_ffmpeg(path, graph):
    """Return the program's samples for all the frames, and their times."""
    how = "-vf", graph, "-fps_mode", "passthrough", "-enc_time_base", "1/3000"
    raw = path.with_suffix(".yuv")
    lines = ffmpeg("-y", "-i", path, *how, raw, *how, "-f", "framecrc", "-").decode().splitlines()
    times = [int(line.split(",")[2]) / 3000 for line in lines if not line.startswith("#")]
    return np.fromfile(raw, np.uint8), times


def samples_of(results):
    return np.frombuffer(b"".join(p.tobytes() for f in results for p in f.planes), np.uint8)


def times_of(results):
    return [frame.info.time for frame in results]


def indices_of(results):
    return [frame.info.index for frame in results]


async def filtered(source, graph):
    """Return the results, and the stage's statistics, in which every frame has an outcome."""
    async with (source | VideoFilter(graph)).open() as run:
        results = [frame async for frame in run]
    assert_balanced(run.stats(), ("Decode", "Source"))
    return results, run.stats()["VideoFilter"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_noise(tmp_path_factory.mktemp("clips") / "a.mkv", "yuv420p", (64, 48), 10)[0]


@pytest.fixture(scope="module")
def interlaced(clip):
    """The same noise in lossless H.264, with the top field first and with the bottom one."""
    paths = {order: clip.with_name(f"{order}.mp4") for order in ("tff", "bff")}
    for order, path in paths.items():
        how = f"-vf setfield={order} -flags +ildct -c:v libx264 -qp 0 -x264-params {order}=1"
        ffmpeg("-i", clip, *how.split(), "-threads", 1, path)
    return paths


@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize(("mode", "each"), [("send_frame", 1), ("send_field", 2)])
async def test_deinterlacing_equals_the_programs(interlaced, order, mode, each):
    path, graph = interlaced[order], f"bwdif=mode={mode}:deint=interlaced"
    results, stats = await filtered(Decode(path), graph)
    samples, times = by_ffmpeg(path, graph)
    # FFmpeg 6.1 changed how bwdif treats the rows at the edges.
    ours, theirs = (s.reshape(10 * each, -1, 64)[:, 4:44] for s in (samples_of(results), samples))
    assert np.array_equal(ours, theirs)
    assert times_of(results) == pytest.approx(times)
    assert indices_of(results) == [n // each for n in range(10 * each)]
    assert not any(f.info.interlaced or f.info.bottom_field_first for f in results)
    assert (stats.entered, stats.filtered) == (10, 0)


@pytest.mark.parametrize("order", ["tff", "bff"])
async def test_the_order_of_the_fields_travels_with_a_frame(interlaced, order):
    source = Decode(interlaced[order])
    results, _ = await filtered(source, "hflip")
    (batch,) = await (source | Resize(16, 16, batch_size=10)).collect()
    for infos in (batch.infos, [frame.info for frame in results]):
        assert [(i.interlaced, i.bottom_field_first) for i in infos] == [
            (True, order == "bff")
        ] * 10


@pytest.mark.parametrize(
    ("graph", "size", "indices"),
    [
        ("crop=30:20:4:6,transpose", (20, 30), range(10)),
        ("pad=80:50:2:2", (80, 50), range(10)),
        ("split[a][b]; [b]vflip[c]; [a][c]hstack", (128, 48), range(10)),
        ("[in]hflip[out]", (64, 48), range(10)),
        ("fps=25,tpad=stop=2:stop_mode=clone", (64, 48), [*range(10), 9, 9]),
        ("select='not(mod(n,3))'", (64, 48), [0, 3, 6, 9]),
        (r"select=gt(n\,6)", (64, 48), [7, 8, 9]),
        ("trim=start_frame=2:end_frame=5", (64, 48), [2, 3, 4]),
        ("setpts=2*PTS", (64, 48), range(10)),
        ("fps=50", (64, 48), sorted([*range(10)] * 2)),
        ("fps=10", (64, 48), [1, 3, 6, 8]),
        ("framestep=4", (64, 48), [0, 4, 8]),
        ("reverse", (64, 48), range(9, -1, -1)),
    ],
)
async def test_pixels_times_and_counts_equal_the_programs(clip, graph, size, indices):
    results, stats = await filtered(Decode(clip), graph)
    samples, times = by_ffmpeg(clip, graph)
    assert np.array_equal(samples_of(results), samples)
    assert times_of(results) == pytest.approx(times)
    assert indices_of(results) == list(indices)
    assert {(f.width, f.height, f.info.width, f.info.height) for f in results} == {size * 2}
    assert stats.filtered == 10 - len(set(indices))


@pytest.mark.parametrize("name", ["yuv444p10le", "yuv420p10le", "yuv422p", "gbrp16le", "gray16le"])
async def test_filters_get_the_sources_own_planes_and_tags(tmp_path, name):
    path, (planes,) = write_noise(tmp_path / "a.mkv", name, (38, 23), **HLG)
    (before,) = await Decode(path, tone_map=False).collect()
    (frame,), _ = await filtered(Decode(path, tone_map=False), "vflip")
    for twin in (frame, pickle.loads(pickle.dumps(frame))):
        assert twin.pixel_format == name
        assert all(map(np.array_equal, twin.planes, [plane[::-1] for plane in planes]))
    assert (frame.color_matrix, frame.color_range) == (before.color_matrix, before.color_range)
    assert replace(frame.info, arrived=0) == replace(before.info, arrived=0)


async def test_a_tone_mapped_frame_is_filtered_as_sdr(tmp_path):
    path, _ = write_noise(tmp_path / "a.mkv", "yuv420p10le", (38, 24), **HLG)
    (before,) = await Decode(path).collect()
    (frame,), _ = await filtered(Decode(path), "vflip")
    assert np.array_equal(frame, before.to_rgb()[::-1])
    assert not frame.info.hdr


async def test_a_filter_that_draws_leaves_its_input_alone():
    rgb = np.random.default_rng(0).integers(1, 256, (9, 11, 3), np.uint8)
    given = Frame.from_rgb(rgb).with_values(mine=1)
    (frame,), _ = await filtered(Source([given]), "negate")
    assert np.array_equal(frame, 255 - rgb)
    assert np.array_equal(given, rgb)
    assert frame.info.values == {"mine": 1}


async def test_a_resize_after_it_sees_the_new_size_and_pixel_aspect(clip):
    (frame, *_), _ = await filtered(Decode(clip, keep_frame=True), "scale=32:48")
    assert (frame.info.pixel_aspect, frame.info.frame.width) == (2, 32)
    prepare = Resize(40, 40, fit="letterbox") | Format()
    (batch,) = await (Source([frame]) | prepare).collect()
    assert batch.infos[0].geometry.to_source([0, 5, 40, 35]).tolist() == [0, 0, 32, 48]


async def test_each_source_has_a_graph_of_its_own(tmp_path):
    counts = {"a": 9, "b": 14}
    for name, count in counts.items():
        write_clip(tmp_path / f"{name}.mp4", count)
    videos = [Decode(tmp_path / f"{name}.mp4", name=name) for name in counts]
    async with (Merge(*videos) | VideoFilter("framestep=2,reverse")).open() as run:
        results = [frame async for frame in run]
    for name, count in counts.items():
        own = [frame for frame in results if frame.info.source == name]
        assert list(map(number_of, own)) == indices_of(own) == [*range(0, count, 2)][::-1]
    stats = run.stats()["VideoFilter"]
    assert (stats.entered, stats.filtered, stats.in_flight) == (23, 11, 0)


@pytest.mark.parametrize("later", [frames(3, (20, 12), start=4), frames(3)], ids=["size", "time"])
async def test_a_new_size_or_an_earlier_time_flushes_the_graph(later):
    graph = "bwdif=send_frame"
    apart = [f for part in (frames(4), later) for f in (await filtered(Source(part), graph))[0]]
    results, stats = await filtered(Source(frames(4) + later), graph)
    assert times_of(results) == times_of(frames(4) + later)
    assert np.array_equal(samples_of(results), samples_of(apart))
    assert stats.filtered == 0


async def test_a_source_whose_error_is_skipped_loses_no_frame():
    source = Merge(Source(then_failing(frames(3))), on_error=lambda failure: None)
    assert indices_of(await (source | VideoFilter("bwdif=0")).collect()) == [0, 1, 2]


@pytest.mark.parametrize("graph", ["bwdif", "fps=10,loop=-1:2"])
async def test_leaving_early_accounts_for_the_frames_that_it_holds(graph):
    with anyio.fail_after(30):
        async with (Source(then_silent(frames(4))) | VideoFilter(graph)).open() as run:
            assert indices_of([await anext(run)]) == [0]
    assert_balanced(run.stats(), "Source")


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("bwdiff", "no filter 'bwdiff'; did you mean 'bwdif'"),
        ("", "a filter is missing"),
        ("hflip,", "a filter is missing"),
        ("select='n", "cannot read a filter"),
        ("fieldmatch,decimate", "decimate needs a constant frame rate; state it first"),
        ("setpts=N/FRAME_RATE/TB,fps=5", "setpts needs a constant frame rate"),
        (None, "graph must be text"),
    ],
)
def test_bad_text_is_refused_at_once(graph, cause):
    with pytest.raises(ArgumentError, match=f"^VideoFilter: .*{cause}"):
        VideoFilter(graph)


@pytest.mark.parametrize(
    ("graph", "error", "cause"),
    [
        ("bwdif=speed=2", ArgumentError, "FFmpeg refuses 'bwdif=speed=2'"),
        ("split", ArgumentError, "must leave one output unconnected, but leaves 2"),
        ("hstack", ArgumentError, "must leave one input unconnected, but leaves 2"),
        ("volume", ArgumentError, "not for video"),
        ("setpts=4e18", InputError, "a filter needs a constant frame rate"),
        ("crop=999:999", InputError, "fails on the 32x16 yuv420p frames of 'Source'"),
    ],
)
async def test_a_graph_that_cannot_run_says_why(graph, error, cause):
    with pytest.raises(error, match=f"^VideoFilter: .*{cause}"):
        await (Source(frames(2)) | VideoFilter(graph)).run()


async def test_a_frame_that_does_not_fit_the_graph_can_be_skipped():
    given = frames(2) + frames(2, (8, 8), start=2) + frames(2, start=4)
    stage = VideoFilter("crop=16:16,bwdif=0").configure(on_error=lambda failure: None)
    async with (Source(given) | stage).open() as run:
        assert indices_of([frame async for frame in run]) == [0, 1, 4, 5]
    assert run.stats()["VideoFilter"].failed == 2
    assert_balanced(run.stats(), "Source")


async def test_it_takes_only_frames():
    with pytest.raises(InputError, match=r"^VideoFilter: needs a Frame, not ndarray"):
        await (Source(frames(1)) | Map(np.asarray) | VideoFilter("hflip")).run()


@pytest.mark.parametrize(
    "graph",
    [
        "scale=20000:20000",
        "scale=9000:9000,scale=8:8",
        "split[a][b];[b]pad=9000:9000,crop=32:16[c];[a][c]hstack",
    ],
)
async def test_no_filter_may_make_a_huge_picture(graph):
    with pytest.raises(InputError, match="over the limit of 67,108,864 pixels; max_pixels raises"):
        await filtered(Source(frames(1)), graph)


async def test_the_limit_can_be_set_and_holds_for_sizes_that_change():
    (frame,) = await (Source(frames(1)) | VideoFilter("scale=64:32", max_pixels=2048)).collect()
    assert frame.width == 64
    for graph in ("scale=66:32", "scale='64+2*n':32:eval=frame"):
        with pytest.raises(InputError, match="over the limit of 2,048 pixels"):
            await (Source(frames(3)) | VideoFilter(graph, max_pixels=2048)).run()


def test_the_filters_metadata_is_what_the_program_prints(tmp_path):
    path, graph = write_clip(tmp_path / "a.mp4", frames=5), "signalstats,scdet,idet"
    printed = ffmpeg(
        "-i", path, "-vf", f"{graph},metadata=print:file=-", "-f", "null", "-"
    ).decode()
    results = anyio.run(
        (Decode(path) | Map(lambda f: f.with_values(mine=1)) | VideoFilter(graph)).collect
    )
    for frame, text in zip(results, printed.split("frame:")[1:], strict=True):
        theirs, ours = dict(line.split("=") for line in text.splitlines()[1:]), frame.info.values
        for name in ("lavfi.signalstats.YAVG", "lavfi.scd.mafd"):
            assert ours[name] == float(theirs[name])
        assert ours["lavfi.idet.single.current_frame"] == theirs["lavfi.idet.single.current_frame"]
        assert ours["mine"] == 1

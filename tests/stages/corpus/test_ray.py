"""`read_videos` on a real cluster. What runs on its workers is defined inside each test."""

import inspect
import os
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from stages import Clips, Decode, Format, Infer, ModelError, Resize, Tile
from streamkit import ArgumentError, Map, Reduce, Stage
from tests.support.clips import write_moving
from tests.support.cluster import local_cluster, second_node
from tests.support.corpus import PREPARE, local_summary, summary, write_corpus
from tests.support.models import means
from tests.support.planes import HLG, write_noise
from tests.support.servers import s3_server, web_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::ray", "ignore::ResourceWarning"),
]


@pytest.fixture(scope="module")
def ray():
    with local_cluster(cpus=2) as ray:
        yield ray
        import psutil  # Ray brings it

        workers = [p for p in psutil.Process().children(recursive=True) if "ray::" in p.name()]
    left = psutil.wait_procs(workers, timeout=20)[1]
    assert [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture
def read_videos(ray):
    from stages.ray import read_videos

    return read_videos


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def apart(rows):
    """Return the results, and the failures' messages by file name."""
    failures = {Path(row["source"]).name: row["error"] for row in rows if row["error"]}
    assert len(failures) == sum(row["error"] is not None for row in rows)
    return [row for row in rows if row["error"] is None], failures


def test_the_cluster_is_on_loopback(ray):
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}


def test_the_rows_equal_a_local_runs(read_videos, videos, monkeypatch):
    monkeypatch.chdir(Path(videos[0]).parent)  # which is not the workers' directory
    names = [Path(video).name for video in videos]
    dataset = read_videos(names, PREPARE).materialize()
    assert dataset.columns() == ["source", "index", "time", "array", "error"]
    assert summary(dataset.take_all()) == local_summary(names)
    assert dataset.take_batch(50)["array"].shape == (50, 3, 24, 32)


def test_tone_map_and_background_reach_the_workers(read_videos, tmp_path):
    hdr, _ = write_noise(tmp_path / "hdr.mkv", "yuv420p10le", **HLG)
    transparent, _ = write_noise(tmp_path / "alpha.mkv", "yuva420p")
    how = {"tone_map": False, "background": (10, 200, 90)}
    rows = read_videos([hdr, transparent], Format(dtype="uint8"), **how).take_all()
    assert len(rows) == 2
    for row in rows:
        (expected,), (plain,) = (Decode(row["source"], **k).collect_blocking() for k in (how, {}))
        assert np.array_equal(row["array"], expected)
        assert not np.array_equal(row["array"], plain)


def test_a_row_for_each_clip_with_its_span(read_videos, tmp_path):
    video = write_moving(tmp_path / "h264.mp4", frames=11, rate=10)
    clips = PREPARE | Clips(4, step=3)
    rows = read_videos([video], clips | Infer(lambda clips: clips.mean((2, 3, 4)))).take_all()
    assert [(row["index"], list(row["span"]), row["error"]) for row in rows] == [
        (n, [n / 10, (n + 3) / 10], None) for n in (0, 3, 6)
    ]
    arrays = read_videos([video], clips).take_batch(3)["array"]
    assert arrays.shape == (3, 4, 3, 24, 32)
    assert np.allclose([row["output"] for row in rows], arrays.mean((2, 3, 4)))


@pytest.mark.parametrize("way", [{}, {"fps": 3}, {"every": 7, "start": 0.3}])
def test_split_videos_give_the_same_rows_in_more_tasks(read_videos, videos, way):
    sources = [Decode(video, **way) for video in videos]
    dataset = read_videos(sources, PREPARE, part_seconds=1.1).materialize()
    assert summary(dataset.take_all()) == local_summary(sources)
    assert dataset.num_blocks() >= len(videos) + 5


def test_a_worker_that_is_killed_midway_loses_and_repeats_nothing(
    ray, read_videos, tmp_path, monkeypatch
):
    """By then Ray holds some blocks of the task, and the second try is batched differently."""
    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 8_000_000)
    video, killed = write_moving(tmp_path / "h264.mp4", frames=200), tmp_path / "killed"
    prepare = Resize(224, 224, batch_size=8) | Format()

    class Mortal(Stage):
        async def work(self, context):
            async for batch in context:
                if killed.exists():
                    await context.emit(batch[:7])
                    await context.emit(batch[7:])
                elif batch.infos[0].index < 150:
                    await context.emit(batch)
                else:
                    killed.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

    rows = read_videos([video], prepare | Mortal()).take_all()
    assert killed.exists()
    assert summary(rows) == local_summary([video], prepare)


def test_a_node_that_is_killed_midway_loses_and_repeats_nothing(ray, read_videos, tmp_path):
    """The node dies in its second task, and takes the blocks of its first along."""
    video = write_moving(tmp_path / "h264.mp4", frames=24)
    sources = [Decode(video, name=f"copy {n}") for n in range(8)]
    prepare = Resize(128, 128, batch_size=8) | Format()  # Ray keeps large blocks on their node.
    log, stuck, killed = tmp_path / "log", tmp_path / "stuck", tmp_path / "killed"

    def note(batch):
        node, first = ray.get_runtime_context().get_node_id(), batch.infos[0]
        if first.index == 8:
            with log.open("a") as file:
                print(node, first.source, file=file)
            if node == doomed and log.read_text().count(doomed) == 2:
                stuck.touch()
                time.sleep(60)
            # The first node leaves enough for the second, however late that starts.
            while node != doomed and first.source > "copy 1" and not killed.exists():
                time.sleep(0.05)
        return batch

    with second_node(ray, cpus=1) as (doomed, kill), ThreadPoolExecutor(1) as thread:
        dataset = read_videos(sources, prepare | Map(note), override_num_blocks=len(sources))
        job = thread.submit(lambda: dataset.materialize().take_all())
        while not (stuck.exists() or job.done()):
            time.sleep(0.05)
        kill()
        killed.touch()
        rows = job.result()

    assert summary(rows) == local_summary(sources, prepare)
    reads = [line.split(" ", 1) for line in log.read_text().splitlines()]
    lost = {source for node, source in reads if node == doomed}
    assert len(lost) == 2
    assert lost <= {source for node, source in reads if node != doomed}


def test_a_task_waits_longer_after_each_death(ray):
    from stages.corpus._task import DatasetJob, run_task

    job = DatasetJob(b"", None, [])

    def waits_after(deaths):
        task = ray.get_runtime_context().get_task_id()
        Path(tempfile.gettempdir(), f"streamkit-{job.key}-{task}").write_bytes(b"." * deaths)
        with mock.patch("stages.corpus._task.time") as clock:
            list(run_task(ray.put(job), []))
        return [call.args[0] for call in clock.sleep.call_args_list]

    waits = ray.get([ray.remote(waits_after).remote(deaths) for deaths in (0, 1, 2, 3, 9)])
    assert waits == [[], [0.25], [0.5], [1], [8]]


def test_a_video_that_kills_every_worker_is_a_failure(read_videos, videos):
    poison = videos[2]

    def crash(frame):
        if frame.info.source == poison:
            os.kill(os.getpid(), signal.SIGKILL)
        return frame

    temporary = Path(os.environ["TMPDIR"])  # the workers' own
    before = set(temporary.glob("streamkit-*-*"))
    dataset = read_videos(videos, Map(crash) | PREPARE, override_num_blocks=1)
    rows, failures = apart(dataset.take_all())
    assert failures == {
        "mpeg2.ts": f"DecodeError: the process that read {poison!r} died of signal 9"
    }
    assert summary(rows) == local_summary([video for video in videos if video != poison])
    assert set(temporary.glob("streamkit-*-*")) <= before


def test_bad_videos_are_rows_and_every_parquet_file_has_every_column(read_videos, videos, tmp_path):
    import pyarrow.parquet

    (tmp_path / "text.mp4").write_text("no video")
    cut = write_moving(tmp_path / "cut.mp4", coding="no-b.mp4", movflags="faststart")
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    latin = shutil.copy(videos[3], tmp_path / os.fsdecode(b"caf\xe9.webm"))
    bad = [tmp_path / "absent.mp4", tmp_path / "text.mp4", tmp_path, cut]
    read_videos([*bad, latin, videos[0]], PREPARE, override_num_blocks=6).write_parquet(
        str(tmp_path / "out")
    )

    files = list((tmp_path / "out").iterdir())
    assert len(files) == 6
    assert {tuple(pyarrow.parquet.read_schema(file).names) for file in files} == {
        ("source", "index", "time", "array", "error")
    }
    rows, failures = apart(pyarrow.parquet.read_table(tmp_path / "out").to_pylist())
    assert {name: message.split(":")[0] for name, message in failures.items()} == {
        "absent.mp4": "SourceNotFoundError",
        "text.mp4": "DecodeError",
        tmp_path.name: "DecodeError",
        "cut.mp4": "TruncatedError",
    }
    names = [Path(row["source"]).name for row in rows]
    assert (names.count("h264.mp4"), names.count("caf\\udce9.webm")) == (100, 9)
    assert 30 < names.count("cut.mp4") < 70


def test_with_no_good_video_there_are_only_the_fixed_columns(read_videos):
    assert read_videos([], PREPARE).count() == 0
    (row,) = read_videos(["absent.mp4"], PREPARE, part_seconds=1).take_all()
    message = "SourceNotFoundError: cannot open 'absent.mp4': there is no such file"
    assert row == {"source": "absent.mp4", "index": None, "time": None, "error": message}


def test_a_stages_error_fails_the_job_unless_it_is_skipped_and_then_it_is_counted(
    read_videos, videos
):
    def picky(frame):
        if frame.info.index in (2, 5):
            raise KeyError("picky")
        return frame

    rows, failures = apart(
        read_videos(videos[3:4], Map(picky).configure(on_error="skip") | PREPARE).take_all()
    )
    assert (len(rows), failures) == (7, {"vp9.webm": "frames lost in Map(picky): 2"})
    with pytest.raises(Exception, match=r"cannot load 'absent\.onnx'") as caught:
        read_videos(videos[3:4], PREPARE | Infer("absent.onnx")).take_all()
    assert ModelError.__name__ in str(caught.value)


def test_each_worker_makes_its_stages_and_loads_its_model_once(read_videos, videos, tmp_path):
    model, log = tmp_path / "model.onnx", tmp_path / "log"
    model.write_bytes(means())

    def make():
        own = shutil.copy(model, tmp_path / f"{os.getpid()}.onnx")
        with log.open("a") as file:
            print(os.getpid(), file=file)
        # A second loading would fail.
        return PREPARE | Infer(own) | Map(lambda batch: own.unlink(missing_ok=True) or batch)

    sources = [Decode(videos[3], name=f"copy {n}") for n in range(12)]
    rows = read_videos(sources, make).take_all()
    assert summary(rows, "logits") == local_summary(sources, PREPARE | Infer(model), "logits")
    workers = log.read_text().split()
    assert len(workers) == len(set(workers)) <= 4


@pytest.mark.parametrize(("cpus", "threads"), [(0.5, 1), (1, 1), (2, 2)])
def test_the_thread_budget_is_what_ray_grants(read_videos, videos, cpus, threads):
    class Budget(Stage):
        async def work(self, context):
            await context.map(lambda frame: {"at": frame.info, "threads": context.device.threads})

    rows = read_videos(videos[3:4], Budget(), num_cpus=cpus).take_all()
    assert [(row["index"], row["threads"]) for row in rows] == [(n, threads) for n in range(9)]


def test_a_long_video_streams_in_bounded_blocks(ray, read_videos, tmp_path, monkeypatch):
    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 8_000_000)
    video = write_moving(tmp_path / "h264.mp4", frames=200)
    dataset = read_videos([video], Resize(224, 224, batch_size=6) | Format())
    sizes = [t.nbytes for t in dataset.iter_batches(batch_size=None, batch_format="pyarrow")]
    assert sum(sizes) > 120_000_000
    assert max(sizes) < 13_000_000


def test_a_later_step_with_a_batch_size_leaves_the_tasks_apart(read_videos, videos):
    dataset = read_videos(videos, PREPARE).map_batches(lambda batch: batch, batch_size=64)
    assert f"ReadVideos: {len(videos)} tasks executed" in dataset.materialize().stats()


@pytest.mark.parametrize(("count", "workers"), [(1, 8), (5, 2), (200, 2), (100_000, 1600)])
def test_tasks_cover_the_list_and_can_occupy_every_worker(ray, count, workers):
    from stages.corpus._datasource import task_sizes

    sizes = list(task_sizes(count, workers))
    assert sum(sizes) == count
    assert len(sizes) >= min(count, 2 * workers)
    assert 1 == sizes[0] == min(sizes) <= max(sizes) <= 64


def test_a_cluster_with_no_workers_yet_gets_enough_tasks_to_grow(
    ray, read_videos, videos, monkeypatch
):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"memory": 1e9})
    monkeypatch.setattr(ray.data, "read_datasource", lambda source, **_: source.get_read_tasks(1))
    assert len(read_videos(videos[:1] * 100, PREPARE)) == 100
    assert len(read_videos(videos[:1] * 2000, PREPARE)) >= 400


def test_other_results_become_columns(read_videos, videos):
    def boxes(batch):
        return [
            {"frame": info, "boxes": np.ones((info.index % 3, 4)), "labels": ["a"] * info.index}
            for info in batch.infos
        ]

    rows = read_videos(videos[3:4], PREPARE | Map(boxes)).take_all()
    assert [(row["boxes"].shape, len(row["labels"])) for row in rows] == [
        ((n % 3, 4), n) for n in range(9)
    ]
    (row,) = read_videos(videos[3:4], Reduce(lambda n, _: n + 1, 0)).take_all()
    assert row == {"source": videos[3], "index": None, "time": None, "value": 9, "error": None}
    rows = read_videos([Decode(videos[3], end=0.01)], Tile(48, 64) | PREPARE).take_all()
    assert [list(row["region"]) for row in rows] == [[0, 0, 48, 64], [48, 0, 96, 64]]


def test_videos_on_a_web_server_are_not_split(read_videos, videos):
    with web_server(Path(videos[0]).parent) as server:
        urls = [f"{server.url}/hevc-open.mkv"]
        rows = read_videos(urls, PREPARE, part_seconds=1).take_all()
        assert len(server.requests) == 1
        assert summary(rows) == local_summary(urls)


def test_videos_in_s3(ray, read_videos, videos):
    from pyarrow import fs

    folder = Path(videos[0]).parent
    names = [f"s3://{folder.name}/{name}" for name in ("h264.mp4", "absent.mp4")]
    expected = local_summary([Decode(videos[0], name=names[0])])
    with s3_server(folder.parent) as variables:
        store = fs.S3FileSystem(
            access_key=variables["AWS_ACCESS_KEY_ID"],
            secret_key=variables["AWS_SECRET_ACCESS_KEY"],
            endpoint_override=variables["AWS_ENDPOINT_URL"],
            region="us-east-1",
        )
        query = f"?region=us-east-1&endpoint_override={variables['AWS_ENDPOINT_URL']}"
        by_url = [Decode(name + query, name=name) for name in names]
        options = {"runtime_env": {"env_vars": variables}}
        if "runtime_env" not in inspect.signature(ray.data.read_datasource).parameters:
            options = {"ray_remote_args": options}
        for dataset in (
            read_videos(names, PREPARE, part_seconds=1.1, filesystem=store).materialize(),
            read_videos(by_url, PREPARE, part_seconds=1.1, **options),
        ):
            rows, failures = apart(dataset.take_all())
            assert summary(rows) == expected
            assert "no such file" in failures["absent.mp4"]


def test_bad_arguments(read_videos):
    lock = threading.Lock()
    for arguments, keywords, message in [
        ((["a.mp4"], Map(lambda frame: lock)), {}, "cannot be sent .* give a function"),
        ((["a.mp4"], Decode("a.mp4") | PREPARE), {}, "stages must be those that follow Decode"),
        ((["a.mp4"], PREPARE), {"fps": 2}, "neither it nor Ray takes an argument 'fps'"),
        ((["a.mp4"], PREPARE), {"part_seconds": 0}, "part_seconds must be a number above 0"),
        ((["a.mp4"], PREPARE), {"num_cpus": 0}, "num_cpus must be a number above 0"),
        ((["a.mp4"], PREPARE), {"filesystem": "s3"}, "filesystem must be one of pyarrow's"),
    ]:
        with pytest.raises(ArgumentError, match=f"^read_videos: .*{message}"):
            read_videos(*arguments, **keywords)

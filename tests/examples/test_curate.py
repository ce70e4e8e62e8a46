import json
import os
import signal
import subprocess
import sys
import tarfile

import curate
import numpy as np
import pytest

from tests.support import ROOT
from tests.support.cluster import private_environment
from tests.support.edits import view, write_edit
from tests.support.media import ffmpeg
from tests.support.models import write_folder
from tests.support.web import wait_for

pytestmark = pytest.mark.slow
ODD_NAME = "<script>&.mp4"
DARK, BLURRED = "eq=contrast=0.1:brightness=-0.42", "gblur=sigma=8"


def write_raw_folder(folder):
    (folder / "deeper").mkdir(parents=True)
    shots = view(0, 75), view(1, 20), view(2, 60, then=BLURRED), view(3, 60, "0"), view(1, 110)
    write_edit(folder / "a.mp4", *shots, view(2, 60, then=DARK))
    shots = (
        view(0, 75),
        view(2, 60, "300+n/2", then="fade=out:50:10"),
        view(3, 60, then="fade=in:0:9"),
    )
    write_edit(folder / "deeper" / "b.MKV", *shots, after="scale=256:144")
    late = write_edit(folder / "late.ts", view(1, 40), options=("-g", 25))
    late.write_bytes(late.read_bytes()[188 * 10 :])  # It begins inside its first GOP.
    (folder / ODD_NAME).write_text("no video")
    return folder


def command(*arguments):
    return [sys.executable, ROOT / "examples" / "curate.py", "in", "--longest", "4", *arguments]


def run(folder, *arguments):
    with private_environment():
        return subprocess.run(command(*arguments), cwd=folder, capture_output=True, text=True)


def is_any_running_in(session):
    listed = subprocess.run(["ps", "-o", "stat=", "-s", str(session)], capture_output=True).stdout
    return any(not state.startswith(b"Z") for state in listed.split())


def samples_in(output):
    """Return the key, the facts and the video of each sample, with any repeats."""
    samples = []
    for shard in sorted((output / "shards").iterdir()):
        with tarfile.open(shard) as tar:
            files = [(member.name, tar.extractfile(member).read()) for member in tar]
        for (name, mp4), (other, facts) in zip(files[::2], files[1::2], strict=True):
            assert (name[:-4] + ".mp4", name[:-4] + ".json") == (name, other)
            samples.append((name[:-4], json.loads(facts), mp4))
    return samples


def test_a_run_that_is_killed_ends_with_each_kept_shot_once(tmp_path):
    import pyarrow.parquet

    write_raw_folder(tmp_path / "in")
    output = tmp_path / "curated"
    with (
        private_environment(),
        subprocess.Popen(command("--no-model"), cwd=tmp_path, start_new_session=True) as process,
    ):
        wait_for(lambda: any(output.rglob("*.tar")))
        os.killpg(process.pid, signal.SIGKILL)
        # Ray's workers have process groups of their own, and take a moment to notice.
        wait_for(lambda: not is_any_running_in(session=process.pid))
    (output / "cutting" / "old").mkdir(parents=True, exist_ok=True)
    with tarfile.open(torn := output / "cutting" / "old" / "torn.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("0-0.mp4"))
    os.truncate(torn, 512)
    stored = {path: path.stat().st_mtime_ns for path in (output / "work").iterdir()}
    result = run(tmp_path, "--no-model")
    assert result.returncode == 0, result.stderr
    assert stored == {path: path.stat().st_mtime_ns for path in (output / "work").iterdir()}
    assert "videos: 100%" in result.stderr

    rows = pyarrow.parquet.read_table(output / "index").to_pylist()
    assert [
        (row["source"], row["start"] and round(row["start"], 1), row["dropped"]) for row in rows
    ] == [
        (ODD_NAME, None, "failed"),
        ("late.ts", None, "incomplete"),
        *(("a.mp4", *each) for each in [(0, None), (3, "short"), (3.8, "blurred"), (6.2, "still")]),
        *(("a.mp4", *each) for each in [(8.6, None), (10.8, None), (13, "dark")]),
        *(("deeper/b.MKV", *each) for each in [(0, "duplicate"), (3, None), (5.4, None)]),
        ("late.ts", 0, "short"),
    ]
    assert "not a video" in rows[0]["error"]
    assert rows[1]["error"] == "frames lost in Decode(late.ts): 24"
    assert rows[9]["duplicate_of"] == rows[2]["key"]
    kept, samples = {row["key"]: row for row in rows if not row["dropped"]}, samples_in(output)
    assert sorted(key for key, _, _ in samples) == sorted(kept)
    for key, facts, mp4 in samples:
        row, clip = kept[key], tmp_path / "clip.mp4"
        clip.write_bytes(mp4)
        with tarfile.open(output / "shards" / row["shard"]) as tar:
            assert f"{key}.mp4" in tar.getnames()
        assert row["start"] - 0.01 <= facts["start"] < facts["end"] <= row["end"] + 0.01
        assert facts["end"] - facts["start"] >= 2 - 1e-6
        gray = "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "gray", "-s", "48x27", "-"
        ours, whole = (
            np.frombuffer(ffmpeg("-i", path, *gray), np.uint8).reshape(-1, 27 * 48).astype(int)
            for path in (clip, tmp_path / "in" / row["source"])
        )
        first = round(25 * facts["start"])
        assert abs(ours - whole[first : round(25 * facts["end"])]).mean() < 1.5
        sound = np.frombuffer(ffmpeg("-i", clip, "-f", "f32le", "-"), np.float32)[:8000]
        pitch = abs(np.fft.rfft(sound)).argmax() * 2 * np.pi / 600  # the tone's time at that pitch
        assert facts["start"] - 0.2 < pitch < facts["start"] + 1
    assert {facts["copied"] for _, facts, _ in samples} == {True, False}

    page = (output / "index.html").read_text()
    assert ("<script>" in page, "&lt;script&gt;&amp;.mp4" in page) == (False, True)
    assert "<h2>kept: 5</h2>" in page
    assert all(f"thumbnails/{key}.jpg" in page for key in kept)
    assert all((output / "thumbnails" / f"{key}.jpg").exists() for key in kept)
    assert "begun with other settings" in run(tmp_path, "--no-model", "--motion", "0").stderr


def test_a_models_embeddings_come_from_the_pass_that_finds_the_shots(tmp_path):
    from stages import Decode, Infer, preprocessing

    tints = "lutyuv=u=90:v=200", "lutyuv=u=200:v=100"
    path = write_edit(tmp_path / "a.mp4", view(0, then=tints[0]), view(1, then=tints[1]))
    model = preprocessing(folder := write_folder(tmp_path / "tiny"), batch_size=8)
    stages = curate.shot_stages(model | Infer(folder / "model.onnx"), 60)
    with (Decode(path) | stages).open_blocking() as results:
        (shots,) = (json.loads(result.value) for result in results)
    assert [(shot["start"], np.argmax(shot["embedding"])) for shot in shots] == [(0, 0), (2, 2)]


def test_duplicates_are_those_that_a_plain_search_finds():
    chance = np.random.default_rng(0)
    shots = [{"key": n, "embedding": curate.unit(chance.normal(size=4))} for n in range(700)]
    curate.drop_duplicates(shots, 0.97)
    kept = []
    for shot in shots:
        twin = next((each for each in kept if each["embedding"] @ shot["embedding"] >= 0.97), None)
        assert shot.get("duplicate_of") == (twin and twin["key"])
        kept += [shot] * (twin is None)
    assert 50 < len(kept) < 600


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # WebDataset leaves its files open.
def test_a_model_trains_on_the_shards(tmp_path):
    torch, webdataset = pytest.importorskip("torch"), pytest.importorskip("webdataset")
    from stages import Format, RandomResizedCrop
    from stages.torch import ClipDataset

    (folder := tmp_path / "in").mkdir()
    write_edit(folder / "a.mp4", view(0, 60, "2*n"), view(1, 60, "2*n", then="lutyuv=v=170"))
    assert run(tmp_path, "--no-model").returncode == 0
    augment = RandomResizedCrop(16, 16, scale=(0.5, 1)) | Format()
    draw = ClipDataset.sampler(frames=4, transform=augment, audio_rate=8000, threads=1)
    shards = [str(path) for path in (tmp_path / "curated" / "shards").iterdir()]
    clips = webdataset.WebDataset(shards, shardshuffle=False).map(
        lambda sample: draw(sample["mp4"]) | {"label": int(json.loads(sample["json"])["start"] > 1)}
    )
    torch.manual_seed(0)
    model, losses, seen = torch.nn.Linear(3, 2), [], set()
    optimiser = torch.optim.Adam(model.parameters(), 0.5)
    for _ in range(40):
        (batch,) = torch.utils.data.DataLoader(clips, batch_size=2)
        assert batch["audio"].abs().amax((1, 2)).min() > 0.3
        seen.add(batch["video"].sum().item())
        loss = torch.nn.functional.cross_entropy(
            model(batch["video"].mean((2, 3, 4))), batch["label"]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert len(seen) == 40
    assert np.mean(losses[-5:]) < 0.3 < losses[0]

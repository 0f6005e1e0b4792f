"""`logger=wandb`, with the real client offline."""

import json
import shutil
import struct

import pytest
import wandb
from support import ROOT, TINY, column, refusal, run
from wandb.proto.wandb_internal_pb2 import Record

from fire_train.data import pack


def records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, in which each fragment has a 7-byte header."""
    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.fixture
def words(photos, tmp_path, monkeypatch):
    for name in ("CACHE", "DATA", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    yield [*TINY, f"data={photos}", f"out={tmp_path / 'run'}", "logger=wandb"]
    wandb.teardown()


def test_curves_panels_and_bundle_go_to_one_run_across_a_resume(words, tmp_path):
    run(*words, "steps=2")
    run(*words, "steps=4")
    logged = [
        record for path in sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb")) for record in records(path)
    ]
    assert len({record.run.run_id for record in logged if record.HasField("run")}) == 1
    history = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in logged
    ]
    assert [row["loss"] for row in history if "loss" in row] == pytest.approx(
        column(tmp_path / "run/metrics.csv", "loss")
    )
    assert len(list((tmp_path / "run/wandb").rglob("*.png"))) == 2
    assert [entry.path for record in logged for entry in record.artifact.manifest.contents] == ["prior.safetensors"] * 2


def test_no_file_of_a_run_holds_a_secret_and_no_shared_one_a_path(words, photos, tmp_path, capsys, monkeypatch):
    pack([str(photos)], tmp_path / "shards")
    command = f"data=pipe:KEY=hunter2 cat {tmp_path}/shards/shard-000000.tar # -H 'Authorization:Bearer hunter2'"
    words = [*words, command, f"preset={shutil.copy(ROOT / 'recipes/presets/fast.yaml', tmp_path)}", "workers=0"]
    monkeypatch.setattr("sys.argv", ["fire-train", *words])
    run(*words, "steps=1")
    run(*words, "steps=2")
    wandb.teardown()
    assert "hunter2" not in "".join(capsys.readouterr())
    assert column(tmp_path / "run/metrics.csv", "step") == [1, 2]
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []
    logged = [record for path in (tmp_path / "run/wandb").glob("offline-run-*/*.wandb") for record in records(path)]
    sent = "".join(str(part) for record in logged for part in (record.run, record.config, record.history))
    assert "fast.yaml" in sent
    assert str(tmp_path) not in sent
    assert str(tmp_path).encode() not in (tmp_path / "run/prior.safetensors").read_bytes()
    refusal(capsys, f"recipe={tmp_path / 'run/config.yaml'}")


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Run.log_artifact"])
def test_its_faults_never_stop_a_run(broken, words, tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise wandb.Error("out of order")

    monkeypatch.setattr(broken, fail)
    run(*words, "steps=2")
    assert (tmp_path / "run/report.html").exists()
    assert "wandb is off" in capsys.readouterr().err

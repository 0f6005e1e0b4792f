import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from huggingface_hub import hf_hub_download
from published_forms import serving

from fire_train.data import pack
from fire_train.data import shards as reading
from fire_train.errors import FireTrainError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "shards-v1"


@pytest.fixture
def shards(photos):
    """Four shards of five images."""
    pack([str(photos)], photos.with_name("shards"), workers=2, shard_size_mb=0.01)
    return photos.with_name("shards")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("shard*")}


def test_shards_train_exactly_as_their_folder(photos, shards, opened, draw):
    folder = opened(photos, validation_images=2)
    for source in (shards, shards / "shard-{000000..000003}.tar"):
        packed = opened(source, validation_images=2)
        assert (packed.exact, packed.fingerprint) == (True, folder.fingerprint)
        assert torch.equal(draw(packed), draw(folder))


def test_webdataset_reads_our_shards(photos, shards):
    samples = list(webdataset.WebDataset(str(shards / "shard-{000000..000003}.tar"), shardshuffle=False))
    assert len({sample["__key__"] for sample in samples}) == 20
    assert all(sample["png"] == (photos / json.loads(sample["json"])["name"]).read_bytes() for sample in samples)


def test_foreign_shards_give_images_and_not_annotations(photos, tmp_path, opened, draw, capsys, monkeypatch):
    monkeypatch.setattr(reading, "_kinds_named", set())
    files = [path.read_bytes() for path in sorted(photos.iterdir())]
    with webdataset.TarWriter(str(tmp_path / "theirs.tar.gz")) as writer:
        for number in range(3):
            writer.write({"__key__": f"a.b/{number}", "png": files[number], "depth.png": files[9], "pyd": b"junk"})
        writer.write({"__key__": "._3", "png": files[8]})
        writer.write({"__key__": "scan", "001.PNG": files[3], "002.PNG": files[4], "png": files[5]})
    assert draw(opened(tmp_path / "theirs.tar.gz"))[..., 2].unique().tolist() == [0, 1, 2, 3, 4, 5]
    assert capsys.readouterr().err.count("depth.png") == 1


def test_format_1_still_opens(opened):
    data = opened(FIXTURE, validation_images=1)
    assert (data.count, data.fingerprint) == (2, "5dea83e7d35137e2")
    assert np.allclose(data.validation[0].pixels[3, 5] * 255, [60, 60, 60])


def test_a_newer_format_and_a_missing_shard_are_refused(shards, opened):
    (shards / "shard-000002.tar").unlink()
    with pytest.raises(FireTrainError, match=r"lacks shard-000002\.tar"):
        opened(shards)
    (shards / "shards.json").write_text('{"fire_train_shards": 2}')
    with pytest.raises(FireTrainError, match="format 2"):
        opened(shards)


@pytest.mark.parametrize("kept", [0, 2048, 2100, 2600])
def test_a_truncated_shard_is_named(shards, opened, kept):
    shard = shards / "shard-000001.tar"
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(FireTrainError, match=r"shard-000001\.tar"):
        opened(shards)


@pytest.mark.parametrize("stops", [[], [0, 2, 3]], ids=["later", "in the first shard"])
def test_an_interrupted_pack_is_refused_and_then_carries_on(photos, shards, tmp_path, opened, monkeypatch, stops):
    def write(shard, sample):
        if int(sample["__key__"]) == stop:
            raise KeyboardInterrupt
        real(shard, sample)

    out, real = tmp_path / "again", webdataset.TarWriter.write
    for stop in [*stops, 12]:  # noqa: B007
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(webdataset.TarWriter, "write", write)
            pack([str(photos)], out, workers=1, shard_size_mb=0.01)
    with pytest.raises(FireTrainError, match="has not finished"):
        opened(out)
    first = (out / "shard-000000.tar").stat()
    for _ in range(2):
        pack([str(photos)], out, workers=3, shard_size_mb=0.01)
    assert contents(out) == contents(shards)
    assert (out / "shard-000000.tar").stat().st_mtime_ns == first.st_mtime_ns


def test_pack_overwrites_nothing_and_names_bad_files(photos, shards, tmp_path, capsys):
    before = contents(shards)
    (photos / "bad.jpg").write_bytes(b"no")
    with pytest.raises(FireTrainError, match="overwrites nothing"):
        pack([str(photos)], shards)
    with pytest.raises(FireTrainError, match="inside"):
        pack([str(photos)], photos / "shards")
    with pytest.raises(FireTrainError, match=r"no readable images.*bad\.jpg"):
        pack([str(photos / "bad.jpg")], tmp_path / "new")
    pack([str(photos)], tmp_path / "new")
    assert "1 unreadable: bad.jpg" in capsys.readouterr().err
    assert contents(shards) == before


def test_shards_from_which_an_earlier_release_lost_images_do_not_pass_for_whole(photos, shards, opened):
    manifest = json.loads((shards / "shards.json").read_text())
    manifest["shards"]["shard-000000.tar"] -= 2
    (shards / "shards.json").write_text(json.dumps(manifest))
    for use in (lambda: opened(shards), lambda: pack([str(photos)], shards)):
        with pytest.raises(FireTrainError, match=r"(?s)left 2 of .*new folder"):
            use()


def test_shards_on_the_hub_are_read_with_its_token_or_from_its_cache(shards, tmp_path, opened, draw):
    shutil.copytree(shards, tmp_path / "datasets/me/set/resolve/v1/train")
    address = "hf://datasets/me/set@v1/train/shard-{000000..000003}.tar"
    with serving(tmp_path) as server:
        server.token = "hf_mine"
        with pytest.raises(FireTrainError, match=r"401.*HF_TOKEN"):
            opened(address)
        os.environ["HF_TOKEN"], server.faults["GET"] = server.token, [429, 503]
        assert blues(draw(opened(address), range(30))) == set(range(20))
        hf_hub_download("me/set", "train/shard-000000.tar", repo_type="dataset", revision="v1")
        server.requests.clear()
        assert len(blues(draw(opened("hf://datasets/me/set@v1/train/shard-000000.tar")))) == 5
        assert not server.requests


def blues(crops):
    return set(crops[..., 2].unique().tolist())


@pytest.mark.parametrize("ranges", [True, False])
def test_streaming_survives_dropped_connections(shards, server, opened, draw, ranges):
    url = f"{server.url}/shards/shard-{{000000..000003}}.tar"
    steady = draw(opened(url), range(30))
    server.requests.clear()
    server.ranges, server.limit = ranges, lambda start: 3000 if ranges or len(server.requests) % 2 else None
    assert torch.equal(draw(opened(url), range(30)), steady)
    assert blues(steady) == set(range(20))


@pytest.mark.parametrize("fault", ["missing", "truncated", "dropping"])
def test_a_shard_that_stays_broken_is_named_cleanly(shards, server, opened, draw, fault):
    data = opened(f"{server.url}/shards/shard-000001.tar?signature=secret")
    shard = shards / "shard-000001.tar"
    if fault == "missing":
        shard.unlink()
    elif fault == "truncated":
        shard.write_bytes(shard.read_bytes()[:4096])
    else:
        server.limit = lambda start: max(0, 3000 - start)
    with pytest.raises(FireTrainError, match=r"^Cannot read the shard http.*shard-000001\.tar\?\*\*\*: ") as caught:
        draw(data, workers=1)
    assert len(str(caught.value).splitlines()) == 2
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("form", ["{url}/one/shard-000000.tar", "pipe:cat '{folder}/shard-000000.tar'", "{folder}"])
def test_one_shard_feeds_many_ranks_and_workers(photos, tmp_path, server, opened, draw, form):
    pack([str(photos)], tmp_path / "one")
    data = opened(form.format(url=server.url, folder=tmp_path / "one"), validation_images=3, cache_limit_gb=0)
    assert (data.exact, data.count, len(data.validation)) == (False, None, 3)
    first, second = (draw(data, range(60), share, workers=2) for share in (range(4), range(4, 8)))
    resumed = draw(data, range(60, 64), range(4))
    assert first.shape == second.shape == (60, 4, 8, 8, 3)
    assert len({batch.numpy().tobytes() for batch in (*first, *second, *resumed)}) == 124
    assert blues(first) == set(range(20)) - {round(image.pixels[0, 0, 2] * 255) for image in data.validation}


def test_a_failing_command_is_named(opened):
    with pytest.raises(FireTrainError, match=r"shard pipe:\*\*\* a-1\.tar: "):
        opened("pipe:false secret a-1.tar")


def test_a_streams_fingerprint_follows_its_content(photos, tmp_path, opened):
    before = opened(photos, cache_limit_gb=0).fingerprint
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert opened(moved, cache_limit_gb=0).fingerprint == before
    (moved / "07.png").unlink()
    assert opened(moved, cache_limit_gb=0).fingerprint != before


def test_a_stream_names_the_images_that_it_skips(photos, tmp_path, opened, draw, capsys):
    (photos / "bad.png").write_bytes(b"no")
    with tarfile.open(tmp_path / "plain.tar", "w") as archive:
        archive.add(photos, ".")
    data = opened(tmp_path / "plain.tar", cache_limit_gb=0)
    capsys.readouterr()
    assert blues(draw(data, range(60))) == set(range(20))
    assert capsys.readouterr().err.count("bad.png") == 1

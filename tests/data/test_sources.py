import re
import shutil
import zipfile

import numpy as np
import pytest

from fire_train.data import check_sources, demo
from fire_train.errors import FireTrainError


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("div2", "such as div2k"),
        ("", "empty name"),
        ("~nobody-here/x", "no file or folder"),
        ("gone-{0..3}.tar", "gone-0.tar"),
        ("s3://bucket/a.tar", "pipe:"),
        ("hf://datasets/owner/name", "OWNER/NAME"),
        ("hf://datasets/owner/name/*.tar", "000..099"),
        ("http://127.0.0.1/a.tar?***", "in full"),
        ("http://127.0.0.1/{0..999}{0..9999}.tar", "limit"),
    ],
)
def test_a_wrong_source_is_named(source, complaint):
    with pytest.raises(FireTrainError, match=complaint):
        check_sources([source])


def test_checking_fetches_nothing(server, monkeypatch, own_cache):
    monkeypatch.setenv("FIRE_TRAIN_DIV2K_URL", f"{server.url}/div2k.zip")
    check_sources(["div2k", "demo", f"{server.url}/{{0..9}}.tar"])
    assert not server.requests
    assert not own_cache.exists()


def test_a_list_saved_on_windows_and_a_union(photos, opened):
    listed = photos.parent / "list.txt"
    listed.write_text(f'# mine\r\nphotos/00.png\r\n\r\n"{photos}/01.png" \r\nphotos/00.png\r\n', "utf-8-sig")
    assert opened(listed).count == 2
    assert opened(listed, photos / "02.png").count == 3
    assert opened(listed, photos).fingerprint == opened(photos).fingerprint


@pytest.mark.parametrize(
    ("line", "complaint"), [("pipe:true", "only the command line"), ("gone.png", "no file"), ("list.txt", "not an")]
)
def test_a_bad_line_is_named(photos, line, complaint):
    (photos / "list.txt").write_text(f"00.png\n{line}\n")
    with pytest.raises(FireTrainError, match=f"line 2: .*{complaint}"):
        check_sources([str(photos / "list.txt")])


def test_an_empty_folder_says_what_it_holds(tmp_path, opened):
    (tmp_path / "a.cr2").touch()
    with pytest.raises(FireTrainError, match=r"No images.*a\.cr2"):
        opened(tmp_path)


def test_div2k_is_fetched_once(photos, server, opened, monkeypatch, capsys):
    monkeypatch.setenv("FIRE_TRAIN_DIV2K_URL", f"{server.url}/DIV2K_train_HR.zip")
    monkeypatch.setenv("FIRE_TRAIN_CHECKSUMS", "off")
    with pytest.raises(FireTrainError, match=r"(?s)DIV2K_train_HR.zip.*data=FOLDER.*preset=demo"):
        opened("div2k")
    with zipfile.ZipFile(photos.parent / "DIV2K_train_HR.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("DIV2K_train_HR")
        for path in photos.iterdir():
            archive.write(path, f"DIV2K_train_HR/00{path.name}")
    server.requests.clear()
    assert opened("div2k").fingerprint == opened(photos).fingerprint
    monkeypatch.setenv("FIRE_TRAIN_DIV2K_URL", f"{server.url}/another/mirror.zip")
    assert opened("div2k").fingerprint == opened(photos).fingerprint
    assert len(server.requests) == 1
    assert re.search(r"Downloading DIV2K, .*academic.* \(.* MB\)", capsys.readouterr().err)


def test_the_demo_validates_on_photos_that_lend_no_colours(opened, monkeypatch, own_cache):
    read, read_pixels = [], demo.read_pixels
    monkeypatch.setattr(demo, "read_pixels", lambda path: read.append(path.name) or read_pixels(path))
    data = opened("demo", patch_size=256, validation_images=16)
    assert sorted(image.name for image in data.validation) == list(demo.HELD_OUT)
    assert {(image.pixels.shape, image.pixels.dtype.type) for image in data.validation} == {((256, 256, 3), np.float32)}
    assert (data.count, len(read), set(read) & set(demo.HELD_OUT)) == (48, 16, set())
    shutil.rmtree(own_cache)
    assert opened("demo").fingerprint == data.fingerprint


def test_every_shipped_photo_is_credited_and_they_stay_small():
    credits = (demo.PHOTOS.parent / "README.md").read_text()
    assert all(f"`{path.name}`" in credits for path in demo.PHOTOS.iterdir())
    assert sum(path.stat().st_size for path in demo.PHOTOS.iterdir()) < 8e6

import os
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from fire_train.data import cache, records
from fire_train.data.loading import Cropping
from fire_train.errors import FireTrainError


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get decoded."""
    names, examine = [], records.examine
    monkeypatch.setattr(records, "examine", lambda name, data: names.append(name) or examine(name, data))
    return names


def test_a_sample_depends_on_seed_and_index_alone(photos, opened, draw):
    data = opened(photos)
    whole = draw(data)
    assert (data.exact, data.count, whole.dtype, whole.shape) == (True, 20, torch.uint8, (5, 8, 8, 8, 3))
    assert torch.equal(draw(data, range(2, 5), range(3, 8), workers=2), whole[2:, 3:])
    assert np.array_equal(pickle.loads(pickle.dumps(data.batches(0, Cropping(8))))(range(8)), whole[0])
    assert not torch.equal(draw(data, seed=1), whole)
    assert torch.equal(data.to_float(whole[0]), whole[0].permute(0, 3, 1, 2) / 255)


def test_crops_cover_images_places_and_symmetries_evenly(photos, opened, draw):
    crops = draw(opened(photos), range(500)).flatten(0, 1).numpy().astype(int)
    epochs = crops[:, 0, 0, 2].reshape(-1, 20)
    assert (np.sort(epochs) == np.arange(20)).all()
    assert len(np.unique(epochs, axis=0)) == len(epochs)
    corners = crops[..., :2].min(axis=(1, 2))
    assert (set(corners[:, 0]), set(corners[:, 1])) == (set(range(17)), set(range(23)))
    squares, counts = np.unique(crops[..., :2] - corners[:, None, None], axis=0, return_counts=True)
    upright = np.dstack(np.indices((8, 8)))
    symmetries = {np.rot90(side, turns).tobytes() for side in (upright, upright[::-1]) for turns in range(4)}
    assert {square.tobytes() for square in squares} == symmetries
    assert counts.min() > 420


@pytest.mark.parametrize(("dtype", "white"), [("u2", 65535), ("f4", 1)])
def test_copies_never_straddle_training_and_validation(photos, opened, draw, dtype, white):
    for number, path in enumerate(sorted(photos.iterdir())):
        pixels = np.array(Image.open(path))  # as bare ramps they would all be one picture, apart from rounding
        pixels[..., :2] = np.random.default_rng(number).integers(256, size=(24, 30, 2))
        Image.fromarray(pixels).save(path)
        Image.open(path).save(path.with_suffix(".BMP"))
        deep = (np.asarray(Image.open(path)) * (white / 255)).astype(dtype)
        tifffile.imwrite(path.with_suffix(".tif"), deep, photometric="rgb")
    data = opened(photos, validation_images=10, white_level=white)
    held = {round(image.pixels[0, 0, 2] * 255) for image in data.validation}
    trained = {round(blue * 255) for blue in draw(data, range(4))[..., 0, 0, 2].flatten().tolist()}
    assert (len(held), data.count, trained) == (4, 32, set(range(20)) - held)


def test_how_many_are_held_out(photos, opened):
    assert [len(opened(photos, validation_images=most).validation) for most in (0, 2, 9)] == [0, 2, 4]
    assert len(opened(photos / "00.png", photos / "01.png", validation_images=9).validation) == 1
    shutil.copy(photos / "00.png", photos / "copy.png")
    with pytest.raises(FireTrainError, match="only one distinct image"):
        opened(photos / "00.png", photos / "copy.png", validation_images=1)


def test_a_moved_renamed_folder_is_the_same_data(photos, opened, draw):
    before = opened(photos, validation_images=2)
    moved = photos.rename(photos.with_name("données {2024} #1 [a,b]"))
    (moved / "03.png").rename(moved / os.fsdecode(b"z.\xe9.PNG"))
    after = opened(moved, validation_images=2)
    assert after.fingerprint == before.fingerprint
    assert torch.equal(draw(after), draw(before))


def test_bad_files_are_counted_and_named_at_every_start(photos, opened, capsys):
    (photos / "cut.png").write_bytes((photos / "00.png").read_bytes()[:60])
    Image.new("L", (7, 50)).save(photos / "thin.png")
    for name in (".DS_Store", "._00.png", "Thumbs.db", "raw.heic"):
        (photos / name).write_bytes(b"\0")
    for _ in range(2):
        assert opened(photos).count == 20
        said = capsys.readouterr().err
        assert all(part in said for part in ("1 unreadable: cut.png", "1 smaller than 8 pixels: thin.png", "raw.heic"))
        assert "Thumbs" not in said
    with pytest.raises(FireTrainError, match=r"(?s)No usable images.*21 smaller.*patch_size=24"):
        opened(photos, patch_size=64)


@pytest.mark.parametrize("limit", [None, 0])
def test_12_bit_gray_beside_8_bit_colour(tmp_path, opened, draw, limit):
    (folder := tmp_path / "camera").mkdir()
    tifffile.imwrite(folder / "a.tif", np.full((9, 9), 4095, np.uint16))
    Image.new("RGB", (9, 11), (51, 51, 51)).save(folder / "b.png")
    with pytest.raises(FireTrainError, match="white_level=4095"):
        opened(folder, cache_limit_gb=limit)
    data = opened(folder, white_level=4095, cache_limit_gb=limit)
    assert data.to_float(draw(data).flatten(0, 1)).unique().tolist() == pytest.approx([0.2, 1])


def test_only_changed_files_are_decoded_again(photos, opened, draw, decoded):
    running = opened(photos)
    crops = draw(running)
    decoded.clear()
    assert (opened(photos).fingerprint, decoded) == (running.fingerprint, [])

    Image.new("RGB", (9, 9), "red").save(path := photos / "extra.bmp")
    (photos / "00.png").unlink()
    red, times = opened(photos), path.stat()
    Image.new("RGB", (9, 9), "blue").save(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert len({running.fingerprint, red.fingerprint, opened(photos).fingerprint}) == 3
    assert (red.count, decoded) == (20, ["extra.bmp"] * 2)
    assert torch.equal(draw(running), crops)


def test_the_cache_does_not_grow_without_bound(photos, opened, draw, own_cache):
    running = opened(photos)
    crops = draw(running)
    for time in range(3):
        for path in photos.iterdir():
            os.utime(path, (time, time))
        assert opened(photos).fingerprint == running.fingerprint
    assert sum(path.stat().st_size for path in own_cache.rglob("*.pixels")) == 20 * 24 * 30 * 3
    assert torch.equal(draw(running), crops)


@pytest.mark.parametrize("damaged", ["*.pixels", "index.npz"])
def test_a_damaged_cache_is_rebuilt(photos, opened, draw, own_cache, damaged):
    crops = draw(opened(photos))
    os.truncate(next(own_cache.rglob(damaged)), 100)
    assert torch.equal(draw(opened(photos)), crops)


def test_disk_is_announced_and_checked_before_use(tmp_path, opened, monkeypatch, capsys, decoded):
    Image.new("RGB", (1000, 1000)).save(tmp_path / "a.png")
    with monkeypatch.context() as patch, pytest.raises(FireTrainError, match=r"(?s)3.0 MB.*1.0 MB is free.*limit_gb"):
        patch.setattr(cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
        opened(tmp_path / "a.png")
    assert not decoded
    opened(tmp_path / "a.png")
    assert "needs about 3.0 MB" in capsys.readouterr().err.splitlines()[0]


JOB = """
import os, sys, time
from fire_train.data import cache, records, sources
cache.SECONDS_BETWEEN_SAVES, records.MAX_THREADS, examine = 0, 1, records.examine
def slowly(name, data):
    time.sleep(0.03)
    if name == sys.argv[2]:
        os.kill(os.getpid(), 9)
    print(name)
    return examine(name, data)
records.examine = slowly
assert len(cache.up_to_date(*sources.resolve(sys.argv[1:2])).rows) == 20
"""


def test_the_cache_survives_a_kill_and_two_jobs_at_once(photos, opened, draw, own_cache, decoded):
    def start(fatal):
        return subprocess.Popen([sys.executable, "-c", JOB, photos, fatal], stdout=subprocess.PIPE, text=True)

    assert start("09.png").wait() == -9
    with next(own_cache.rglob("*.pixels")).open("ab") as file:
        file.write(b"half an image")
    jobs = [start(""), start("")]
    redone = [name for job in jobs for name in job.communicate()[0].split()]
    assert [job.returncode for job in jobs] == [0, 0]
    assert len(set(redone)) == len(redone) < 20
    crops = draw(opened(photos))
    assert not decoded
    shutil.rmtree(own_cache)
    assert torch.equal(draw(opened(photos)), crops)

import cv2
import numpy as np
import pytest
import tifffile
from support import picture

from fire_train.images.files import write_image


@pytest.mark.parametrize("limit", [None, 0])
def test_every_plane_of_a_stack_is_trained_on(tmp_path, opened, draw, limit):
    stack = np.arange(6, dtype=np.uint8).reshape(3, 2, 1, 1) * np.ones((9, 9), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "TCYX"})
    assert set(draw(opened(tmp_path / "a.tif", cache_limit_gb=limit), range(12)).unique().tolist()) == set(range(6))


@pytest.mark.parametrize("limit", [None, 0])
def test_resized_copies_never_straddle_training_and_validation(tmp_path, opened, draw, limit):
    """A picture's blue is its number."""
    for number in range(10):
        pixels = picture(number, 96, 96)
        pixels[..., 2] = number / 255
        write_image(tmp_path / f"in/{number}.png", pixels)
        write_image(tmp_path / f"in/{number}-small.png", cv2.resize(pixels, (72, 72), interpolation=cv2.INTER_AREA))
    data = opened(tmp_path / "in", validation_images=3, cache_limit_gb=limit)
    held = {round(image.pixels[0, 0, 2] * 255) for image in data.validation}
    assert held
    assert set(draw(data, range(30))[..., 2].unique().tolist()) == set(range(10)) - held


@pytest.mark.parametrize("limit", [None, 0])
def test_the_frames_of_one_scene_can_still_be_trained_on(tmp_path, opened, draw, limit):
    frames = picture(0, 64, 64)[..., 0] * 255 + np.random.default_rng(0).normal(0, 1, (10, 64, 64))
    tifffile.imwrite(tmp_path / "a.tif", frames.astype(np.uint8))
    data = opened(tmp_path / "a.tif", validation_images=2, cache_limit_gb=limit)
    assert (len(data.validation), len(data.sketches), len(draw(data))) == (2, 8, 5)

import cv2
import numpy as np
import pytest

from fire_train.config.problems import MaskFileOptions
from fire_train.degradations.mask_files import MaskFile

SOFT = cv2.line(np.full((64, 64), 255, np.uint8), (3, 9), (60, 41), 0, 4, cv2.LINE_AA)
HARD = np.where(SOFT == 255, 255, 0).astype(np.uint8)


def observed(path, pixels):
    cv2.imwrite(str(path), pixels, [cv2.IMWRITE_JPEG_QUALITY, 85] * (path.suffix == ".jpg"))
    return MaskFile(MaskFileOptions(file=path)).observed.numpy()


@pytest.mark.parametrize(
    "pixels", [HARD, HARD // 255, SOFT, np.dstack([np.arange(64 * 64).reshape(64, 64).astype(np.uint8)] * 3 + [SOFT])]
)
def test_only_what_is_wholly_white_or_opaque_is_observed(pixels, tmp_path):
    assert np.array_equal(observed(tmp_path / "mask.png", pixels), HARD > 0)


def test_a_jpegs_specks_are_no_holes(tmp_path):
    found = observed(tmp_path / "mask.jpg", HARD)
    assert not found[HARD == 0].any()
    assert found[HARD > 0].mean() > 0.995

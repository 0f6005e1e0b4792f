"""Test pictures of any size and number."""

from pathlib import Path

import numpy as np

from fire_train.images.files import read_image, write_image
from fire_train.runtime.files import shipped


def photos(folder: Path, count: int, height: int, width: int) -> Path:
    """Writes different crops of one mirrored photo into `folder`."""
    photo = np.pad(read_image(shipped("data") / "photos/coffee.png"), ((0, height), (0, width), (0, 0)), "reflect")
    for n in range(count):
        write_image(folder / f"{n}.png", photo[n // 40 * 5 :, n % 40 * 5 :][:height, :width])
    return folder

"""The README's example: a shaken photo with its kernel, and the picture of its restoration.

python -m benchmarks.strip
"""

import tempfile
from pathlib import Path

import numpy as np

import fire_train
from benchmarks.real_photos import photograph
from fire_train.config.operators import CameraShakeOptions
from fire_train.degradations.blurs import CameraShake
from fire_train.images.files import read_image, write_image

PHOTO, DOCS = Path("data/photos/tulips.png"), Path("docs")

if __name__ == "__main__":
    shake = CameraShake(CameraShakeOptions.check({"extent": 20})).kernels(fire_train.Rng.of(2, ["strip"]))[0].numpy()
    write_image(kernel := DOCS / "example/kernel.png", shake[..., None] / shake.max())
    truth = photograph(read_image(PHOTO), kernel, shaken := DOCS / "example/shaken.png")
    with tempfile.TemporaryDirectory() as folder:
        (out,) = fire_train.restore(shaken, problem={"name": "blur", "kernel": kernel}, out=Path(folder, "out.png"))
        gap = np.ones((len(truth), 6, 3))
        write_image(DOCS / "strip.png", np.hstack([read_image(shaken), gap, read_image(out), gap, truth]))

"""The published weights that go by name."""

from dataclasses import dataclass
from pathlib import Path

from fire_train.errors import FireTrainError, nearest
from fire_train.runtime.downloads import fetch
from fire_train.runtime.hub import hub_url


@dataclass(frozen=True)
class Published:
    """`licence` is that of the authors' repository. The size in bytes and the checksum are second-hand."""

    title: str
    url: str
    licence: str
    size: int | None = None
    sha256: str = ""


SWINIR = "https://github.com/JingyunLiang/SwinIR/releases/download/v0.0/001_classicalSR_DF2K_s64w8_SwinIR-M_x{}.pth"

PUBLISHED: dict[str, Published] = {
    "restormer": Published(
        "Restormer for defocus deblurring",
        hub_url("deepinv/restormer", "single_image_defocus_deblurring.pth"),
        "MIT; earlier revisions Academic Public License (non-commercial)",
        104_700_429,
        "7dce451f33f8f5e0faf7c4e3996e5dcc1bd425ecd1ada99b0f9750e490fd4c9e",
    ),
    "big_lama": Published(
        "big-lama",
        hub_url("smartywu/big-lama", "big-lama.zip"),
        "Apache-2.0; earlier revisions BSD 3-Clause",
        381_428_720,
        "f1b358ca24093b93a106183b98a3dea6e8ed09f3b43ea7251eb2c81e7b4575f6",
    ),
    "drunet": Published(
        "DRUNet",
        hub_url("deepinv/drunet", "drunet_color.pth"),
        "MIT",
        130_579_305,
        "479abe3c5327dfd10ff54a80ec7d4098ca80752a5c9492cdff31cee430bec4b4",
    ),
    "scunet": Published(
        "SCUNet",
        hub_url("deepinv/scunet", "scunet_color_real_psnr.pth"),
        "Apache-2.0",
        71_982_841,
        "fa78899ba2caec9d235a900e91d96c689da71c42029230c2028b00f09f809c2e",
    ),
    "swinir_x2": Published(
        "SwinIR x2",
        SWINIR.format(2),
        "Apache-2.0",
        67_277_475,
        "2032ebf8f401dd3ce2fae5f3852117cb72101ec6ed8358faa64c2a3fa09ed4ac",
    ),
    "swinir_x3": Published("SwinIR x3", SWINIR.format(3), "Apache-2.0"),
}


def fetch_published(name: str, instead: str) -> Path:
    """The local file of these weights, downloaded on first use. `instead` ends the error if that fails."""
    if name not in PUBLISHED:
        raise FireTrainError(
            f"No published weights are named {name}. Did you mean {nearest(name, PUBLISHED)}?\n"
            f"The names are {', '.join(PUBLISHED)}."
        )
    weights = PUBLISHED[name]
    return fetch(weights.url, title=weights.title, size=weights.size, sha256=weights.sha256, instead=instead)

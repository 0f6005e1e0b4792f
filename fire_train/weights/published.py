"""The published weights that go by name."""

from dataclasses import dataclass
from pathlib import Path

from fire_train.errors import FireTrainError, nearest
from fire_train.runtime.downloads import fetch, hub_url


@dataclass(frozen=True)
class Published:
    """`licence` is that of the authors' repository. `size` is in bytes, and None leaves it to the server."""

    title: str
    url: str
    licence: str
    size: int | None = None


SWINIR = "https://github.com/JingyunLiang/SwinIR/releases/download/v0.0/001_classicalSR_DF2K_s64w8_SwinIR-M_x{}.pth"

PUBLISHED: dict[str, Published] = {
    "restormer": Published(
        "Restormer for defocus deblurring",
        hub_url("deepinv/restormer", "single_image_defocus_deblurring.pth"),
        "MIT; earlier revisions Academic Public License (non-commercial)",
    ),
    "big_lama": Published(
        "big-lama", hub_url("smartywu/big-lama", "big-lama.zip"), "Apache-2.0; earlier revisions BSD 3-Clause"
    ),
    "drunet": Published("DRUNet", hub_url("deepinv/drunet", "drunet_color.pth"), "MIT"),
    "scunet": Published("SCUNet", hub_url("deepinv/scunet", "scunet_color_real_psnr.pth"), "Apache-2.0"),
    "swinir_x2": Published("SwinIR x2", SWINIR.format(2), "Apache-2.0"),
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
    return fetch(weights.url, title=weights.title, size=weights.size, instead=instead)

"""Training images, from any source to batches of crops.

`sources` finds the files, `shards` reads them, and `cache` decodes them once. `cached` crops from those pixels, and
`streamed` from files as they arrive. Names are imported on first use, because only training needs torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fire_train.data.loading import TrainingData
    from fire_train.data.opening import open_data
    from fire_train.data.packing import pack
    from fire_train.data.sources import check_sources

__all__ = ["TrainingData", "check_sources", "open_data", "pack"]
_HOMES = {"TrainingData": "loading", "check_sources": "sources", "open_data": "opening", "pack": "packing"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

"""Choose between the cache and streaming."""

from collections.abc import Sequence

from fire_train.data.cache import estimate_bytes
from fire_train.data.cached import CachedData
from fire_train.data.loading import TrainingData
from fire_train.data.sources import resolve
from fire_train.data.streamed import StreamedData
from fire_train.runtime.addresses import is_remote
from fire_train.runtime.terminal import say, size_text

CACHE_LIMIT_GB = 100.0  # fixed, and not a share of the free disk, so that every node and every restart agrees


def open_data(
    sources: Sequence[str],
    *,
    patch_size: int,
    validation_images: int,
    white_level: float | None,
    cache_limit_gb: float | None = None,
) -> TrainingData:
    """The union of `sources`, with up to `validation_images` held out. Many processes may call this at once."""
    found = resolve(sources)
    limit = 1e9 * (CACHE_LIMIT_GB if cache_limit_gb is None else cache_limit_gb)
    if any(is_remote(file) for source in found for file in source.files):
        reason = "it has remote shards"
    elif (size := sum(estimate_bytes(source, source.files) for source in found)) > limit:
        reason = f"its pixels, about {size_text(size)}, are over cache_limit_gb={limit / 1e9:g}"
    else:
        return CachedData(found, patch_size, validation_images, white_level)
    say(f"Streaming the data, as {reason}. A resumed run will draw other samples than an unbroken one.")
    return StreamedData(found, patch_size, validation_images, white_level)

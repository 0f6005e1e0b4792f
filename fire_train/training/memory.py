"""How many patches one forward pass can take."""

import torch
from torch import Tensor

from fire_train.errors import FireTrainError
from fire_train.prior import Prior
from fire_train.rng import Rng
from fire_train.runtime.devices import free_memory
from fire_train.runtime.terminal import size_text

PROBE_SIZE = 64
MARGIN = 1.25  # on the saved activations, for the backward pass's temporaries and for fragmentation
WORKING_BYTES_PER_PIXEL = 2_000  # of layers that save nothing, as a frozen trunk
RESERVE = 500_000_000
MOST_ON_A_CPU = 4_000_000_000  # larger passes gain nothing there


def fit_micro_batch(prior: Prior, patch_size: int, device: torch.device, processes: int) -> int:
    """The largest micro-batch that fits. If not even one patch does, it is 1, with activations recomputed."""
    network = prior.restorer.network
    trained = sum(parameter.nbytes for parameter in network.parameters() if parameter.requires_grad)
    room = free_memory(device, processes) - 8 * trained - RESERVE  # gradients, moments, and a checkpoint's copy
    needed = _bytes_per_patch(prior, patch_size, device)
    fits = max(1, (min(room, MOST_ON_A_CPU) if device.type == "cpu" else room) // needed)
    if needed > room and hasattr(network, "recompute"):
        network.recompute = True  # type: ignore[assignment]
        needed = _bytes_per_patch(prior, patch_size, device) + needed // 10  # one block is rebuilt at a time
    if needed > room:
        raise FireTrainError(
            f"One {patch_size}-pixel patch needs about {size_text(needed)}, but {size_text(max(room, 0))} are "
            f"free on {device}.\n"
            "Lower patch_size, or set micro_batch=1 to try anyway."
        )
    return fits


def _bytes_per_patch(prior: Prior, patch_size: int, device: torch.device) -> int:
    """From what autograd saves for two small patches and for one: the difference leaves the weights out."""
    side = min(patch_size, PROBE_SIZE)
    per_pixel = (_saved_bytes(prior, 2, side, device) - _saved_bytes(prior, 1, side, device)) / side**2
    return int((MARGIN * per_pixel + WORKING_BYTES_PER_PIXEL) * patch_size**2)


def _saved_bytes(prior: Prior, count: int, side: int, device: torch.device) -> int:
    saved: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
        prior(torch.full((count, 3, side, side), 0.5, device=device), Rng.of(0, range(count), device))
    total = sum(storage.nbytes() for storage in saved.values())
    saved.clear()
    return total

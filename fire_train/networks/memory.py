"""How many patches one pass with gradients can take."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fire_train.errors import FireTrainError
from fire_train.runtime.devices import free_memory
from fire_train.runtime.terminal import size_text

PROBE_SIZE = 64
MARGIN = 1.25  # on the saved activations, for the backward pass's temporaries and for fragmentation
WORKING_BYTES_PER_PIXEL = 2_000  # of layers that save nothing, as a frozen trunk
RESERVE = 500_000_000
MOST_ON_A_CPU = 4_000_000_000  # larger passes gain nothing there

Forward = Callable[[int, int], object]  # runs one pass on so many patches of this side


def fit_micro_batch(
    networks: Sequence[nn.Module],
    forward: Forward,
    patch_size: int,
    device: torch.device,
    processes: int = 1,
    probe: int = PROBE_SIZE,
) -> int:
    """The largest micro-batch that fits. If not even one patch does, it is 1, with activations recomputed."""
    trained = sum(p.nbytes for network in networks for p in network.parameters() if p.requires_grad)
    needed = _bytes_per_patch(forward, patch_size, probe)  # first, since frozen layers keep what they prepare
    room = free_memory(device, processes) - 8 * trained - RESERVE  # gradients, moments, and a checkpoint's copy
    fits = max(1, (min(room, MOST_ON_A_CPU) if device.type == "cpu" else room) // needed)
    if needed > room and (able := [network for network in networks if hasattr(network, "recompute")]):
        for network in able:
            network.recompute = True  # type: ignore[assignment]
        needed = _bytes_per_patch(forward, patch_size, probe) + needed // 10  # one block is rebuilt at a time
    if needed > room:
        raise FireTrainError(
            f"One {patch_size}-pixel patch needs about {size_text(needed)}, but {size_text(max(room, 0))} are "
            f"free on {device}.\n"
            "Lower patch_size (in tune, crop_size), or set micro_batch=1 to try anyway."
        )
    return fits


def _bytes_per_patch(forward: Forward, patch_size: int, probe: int) -> int:
    """From what autograd saves for two small patches and for one: the difference leaves the weights out."""
    side = min(patch_size, probe)
    per_pixel = max(_saved_bytes(forward, 2, side) - _saved_bytes(forward, 1, side), 0) / side**2
    return int((MARGIN * per_pixel + WORKING_BYTES_PER_PIXEL) * patch_size**2)


def _saved_bytes(forward: Forward, count: int, side: int) -> int:
    saved: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
        forward(count, side)
    total = sum(storage.nbytes() for storage in saved.values())
    saved.clear()
    return total

"""How a fast path is tried against the plain operations, before it is trusted."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

TOLERANCE = 0.01
ROUNDING_MARGIN = 3.0


def check_close(found: Tensor, exact: Tensor, *, plain: Tensor | None = None, given: Tensor | None = None) -> None:
    """`found` must be within 1% of `exact`, beyond a few times the error that `plain` has from its lower precision.

    A residual network's output is mostly what it was `given`, so the 1% is of what it adds to that.
    """
    exact = exact.detach().float()

    def distance(other: Tensor) -> Tensor:
        return (other.detach().to(exact) - exact).norm()

    allowed = TOLERANCE * (exact.norm() if given is None else distance(given))
    allowed += torch.finfo(torch.float32).eps * exact.norm()
    if plain is not None:
        allowed += ROUNDING_MARGIN * distance(plain)
    if exact.isfinite().all() and not (error := distance(found)) <= allowed:
        raise RuntimeError(f"the results are {error:.3g} from the plain operations', where {allowed:.3g} is allowed")


@contextmanager
def own_autograd(device: torch.device) -> Iterator[None]:
    """Free of the caller's autocast, and of the hooks by which it counts or recomputes what autograd saves."""
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.autocast(device.type, enabled=False), own_hooks:
        yield

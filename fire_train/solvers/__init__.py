"""Algorithms that solve an `InverseProblem`. Each yields its iterates, and none sees the truth.

Each module here is one solver with its options, and is found by being here. Help and mistakes in keys must answer
without torch, so a module imports it only inside its functions.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Step(NamedTuple):
    x: "Tensor"
    """After the data step."""
    u: "Tensor"
    """After the priors' step."""


for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

"""Fine-tune restoration networks as FiRe priors, and prove them inside FiRe-HQS.

Names are imported when first used, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fire_train.api import evaluate, read_image, restore, solve, train, tune, write_image
    from fire_train.config.degradations import DegradationOptions
    from fire_train.config.fields import Range
    from fire_train.config.losses import LossOptions
    from fire_train.config.networks import NetworkOptions
    from fire_train.config.schedules import Scheduled
    from fire_train.config.solvers import DegradingOptions, SolverOptions
    from fire_train.degradations import Degradation
    from fire_train.errors import FireTrainError
    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.registry import DEGRADATIONS, LOSSES, NETWORKS, SOLVERS
    from fire_train.rng import Rng
    from fire_train.solvers.fire import fire_hqs
    from fire_train.weights.bundle import load_bundle, save_bundle

__version__ = "0.6.0"
__all__ = [
    "DEGRADATIONS",
    "LOSSES",
    "NETWORKS",
    "SOLVERS",
    "Degradation",
    "DegradationOptions",
    "DegradingOptions",
    "FireTrainError",
    "InverseProblem",
    "LossOptions",
    "NetworkOptions",
    "Prior",
    "Range",
    "Rng",
    "Scheduled",
    "SolverOptions",
    "evaluate",
    "fire_hqs",
    "load_bundle",
    "read_image",
    "restore",
    "save_bundle",
    "solve",
    "train",
    "tune",
    "write_image",
]
_MODULES = (
    *("errors", "registry", "config.fields", "config.networks", "config.degradations"),
    *("config.losses", "config.schedules", "config.solvers"),
    *("rng", "problem", "degradations", "prior", "weights.bundle", "solvers.fire", "api"),
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:  # from light to heavy
            if hasattr(loaded := import_module(f"{__name__}.{module}"), name):
                return getattr(loaded, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The networks, degradations, solvers and losses that a command can name, and the plug-ins that add to them."""

import hashlib
import runpy
import secrets
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from fire_train.errors import FireTrainError, nearest

Builder = TypeVar("Builder", bound=Callable[..., Any])


class Registry:
    """Each name has an options class, which needs no torch, and a builder: the class or function that does the work.

    `home` is the module that declares the package's own names.
    """

    def __init__(self, kind: str, home: str) -> None:
        self.kind, self.home = kind, home
        self._options: dict[str, Any] = {}
        self.builders: dict[str, Callable[..., Any]] = {}

    @property
    def options(self) -> dict[str, Any]:
        import_module(self.home)
        return self._options

    def declare(self, options: Builder) -> Builder:
        """Decorate an options class. The default of its `name` field is the name that users type."""
        name = options.model_fields["name"].default  # type: ignore[attr-defined]
        if not isinstance(name, str):
            raise FireTrainError(f'{options.__name__} needs a name: add the field `name: str = "my_{self.kind}"`.')
        earlier = self.options.get(name, options)  # a notebook's cell that runs again replaces its own class
        if (earlier.__module__, earlier.__qualname__) != (options.__module__, options.__qualname__):
            raise FireTrainError(f"There is already a {self.kind} named {name}. Give yours another name.")
        self.options[name] = options
        return options

    def register(self, options: Any) -> Callable[[Builder], Builder]:
        """Decorate the class or function that belongs to `options`."""
        source = sys._getframe(1).f_code.co_filename

        def add(builder: Builder) -> Builder:
            name = self.declare(options).model_fields["name"].default
            self.builders[name] = builder
            if not Path(source).is_relative_to(Path(__file__).parent):
                plugin_digests[f"{self.kind} {name}"] = _digest_of_source(Path(source))
            return builder

        return add

    def knows(self, name: str) -> bool:
        if name not in self.options:
            _load_installed_plugins()
        return name in self.options

    def find(self, name: str, others: tuple[str, ...] = ()) -> Any:
        """`others` are further names that the caller would have accepted."""
        if not self.knows(name):
            known = dict.fromkeys([*others, *self.options])
            raise ValueError(
                f"there is no {'problem' if others else self.kind} named {name!r}. "
                f"Did you mean {nearest(name, known)}?\nKnown: {', '.join(known)}. For your own, add --plugin FILE.py"
            )
        return self.options[name]

    def build(self, options: Any) -> Any:
        return self.builders[options.name](options)

    def origin(self, name: str) -> str | None:
        """Changes with a plug-in's code, so that results of the earlier code are not reused."""
        return plugin_digests.get(f"{self.kind} {name}")


NETWORKS = Registry("network", "fire_train.config.networks")
DEGRADATIONS = Registry("degradation", "fire_train.config.operators")
SOLVERS = Registry("solver", "fire_train.solvers")
LOSSES = Registry("loss", "fire_train.config.losses")
plugin_digests: dict[str, str] = {}


def _digest_of_source(path: Path) -> str:
    """Code with no file, as in a notebook, counts as new each time that it is registered."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else secrets.token_hex(16)


@cache
def _load_installed_plugins() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group="fire_train.plugins"):
        entry.load()


def load_plugin(path: Path) -> None:
    """Run a file that the user named on the command line. Recipes and bundles have no way to call this."""
    if not path.is_file():
        raise FireTrainError(f"There is no plug-in file {path}.")
    runpy.run_path(str(path), run_name=path.stem)

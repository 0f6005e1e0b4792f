"""The networks and degradations that a recipe or bundle can name, and the plug-ins that add to them."""

import hashlib
import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from fire_train.errors import FireTrainError, nearest

Builder = TypeVar("Builder", bound=Callable[..., Any])


class Registry:
    """Each name has an options class, which needs no torch, and a builder that makes the thing from its options."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.options: dict[str, Any] = {}
        self._builders: dict[str, Callable[..., Any]] = {}

    def declare(self, options: Builder) -> Builder:
        """Decorate an options class. The default of its `name` field is the name that users type."""
        name = options.model_fields["name"].default  # type: ignore[attr-defined]
        if not isinstance(name, str):
            raise FireTrainError(f'{options.__name__} needs a name: add the field `name: str = "my_{self.kind}"`.')
        if self.options.setdefault(name, options) is not options:
            raise FireTrainError(f"There is already a {self.kind} named {name}. Give yours another name.")
        return options

    def register(self, options: Any) -> Callable[[Builder], Builder]:
        """Decorate the class or function that is called with an instance of `options`."""

        def add(builder: Builder) -> Builder:
            self._builders[self.declare(options).model_fields["name"].default] = builder
            return builder

        return add

    def find(self, name: str) -> Any:
        if name not in self.options:
            _load_installed_plugins()
        if name not in self.options:
            raise ValueError(
                f"there is no {self.kind} named {name!r}. Did you mean {nearest(name, self.options)}?\n"
                f"Known: {', '.join(self.options)}. For your own, add --plugin FILE.py"
            )
        return self.options[name]

    def build(self, options: Any) -> Any:
        return self._builders[options.name](options)


NETWORKS = Registry("network")
DEGRADATIONS = Registry("degradation")
plugin_digests: list[str] = []  # so that a stored result is not reused once a plug-in file has changed


@cache
def _load_installed_plugins() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group="fire_train.plugins"):
        entry.load()


def load_plugin(path: Path) -> None:
    """Run a file that the user named on the command line. Recipes and bundles have no way to call this."""
    if not path.is_file():
        raise FireTrainError(f"There is no plug-in file {path}.")
    plugin_digests.append(hashlib.sha256(path.read_bytes()).hexdigest())
    runpy.run_path(str(path), run_name=path.stem)

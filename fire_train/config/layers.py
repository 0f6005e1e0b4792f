"""Reading YAML files and `key=value` arguments, and laying one over another."""

import re
from pathlib import Path
from typing import Any

import yaml

from fire_train.config.fields import as_list
from fire_train.errors import FireTrainError

MAX_YAML_BYTES = 1_000_000
MAX_NESTING = 20
MAX_YAML_VALUES = 100_000
LIST_WITH_KEYS = re.compile(r"\[(.*,)?\s*\{\s*\w+: ")  # as in a recipe: [{share: 0.3}]


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, so that `2024_01`, `no` and `1e-4` mean what their key's type says."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise yaml.YAMLError(f"it nests deeper than {MAX_NESTING} levels")
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            children = [child for pair in node.value for child in pair]
        if not hasattr(node, "size"):  # an alias counts at its full size; one inside its own anchor has no end
            endless = node.end_mark is None
            node.size = MAX_YAML_VALUES + 1 if endless else 1 + sum(child.size for child in children)
        if node.size > MAX_YAML_VALUES:
            raise yaml.YAMLError(f"it expands to more than {MAX_YAML_VALUES:,} values")
        return node


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if str(key.value) in seen:
            raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets {key.value} a second time")
        seen.add(str(key.value))


def _parse_yaml(content: bytes | str, source: object) -> Any:
    try:
        if len(content) > MAX_YAML_BYTES:
            raise yaml.YAMLError(f"it is larger than {MAX_YAML_BYTES:,} bytes")
        return yaml.load(content, _TextLoader)
    except yaml.reader.ReaderError as error:
        raise FireTrainError(f"Cannot read {source}: it is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        raise FireTrainError(re.sub(r'in "<\w+ string>", ', "", f"Cannot read {source}: {error}")) from error


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = _parse_yaml(file.read(MAX_YAML_BYTES + 1), path)
    except OSError as error:
        raise FireTrainError(f"Cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise FireTrainError(f"{path} should hold `key: value` lines. `fire-train recipes NAME` prints an example.")
    return values


def write_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def heading(verb: str) -> str:
    """The start of the configuration that a command leaves in its folder."""
    return f"# Written by fire-train {verb}."


def written_by(verb: str, path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(heading(verb).encode())


def split_arguments(arguments: list[str]) -> dict[str, Any]:
    """`key=value` words, split at the first `=`. The value stays exactly as typed, unless it is a list with keys."""
    for word in arguments:
        if "=" not in word:
            raise FireTrainError(
                f'Expected key=value, but found {word!r}. Quote values that have spaces: data="My Photos".'
            )
    pairs = (word.split("=", 1) for word in arguments)
    return {key: _parse_yaml(value, key) if LIST_WITH_KEYS.match(value) else value for key, value in pairs}


def overlay(base: Any, over: Any, path: str = "") -> Any:
    """`over` laid on `base`. A key is a dotted path, unless keys stand below it: a method's label may have dots.

    A word where there are keys sets `name`, and a new name drops the old one's keys, `noise` apart. On a list, a
    numbered key goes to that item and any other key goes to every item.
    """
    if isinstance(over, str) and isinstance(base, dict) and "name" in base and as_list(over) == [over]:
        over = {"name": over}
    if not isinstance(over, dict):
        return over
    if path.count(".") > MAX_NESTING:
        raise FireTrainError(f"The key {path[:60]}... nests deeper than {MAX_NESTING} levels.")
    if isinstance(base, str):
        base = {"name": base} if as_list(base) == [base] else as_list(base)
    if isinstance(base, list) and "name" not in over:
        return _overlay_items(base, over, path)
    merged = dict(base) if isinstance(base, dict) else {}
    if over.get("name", merged.get("name")) != merged.get("name"):
        merged = {"noise": merged["noise"]} if "noise" in merged else {}
    for dotted in sorted(over, key=lambda key: str(key).count(".")):
        key, _, rest = (str(dotted), "", "") if isinstance(over[dotted], dict) else str(dotted).partition(".")
        merged[key] = overlay(merged.get(key), {rest: over[dotted]} if rest else over[dotted], f"{path}{key}.")
    return merged


def _overlay_items(items: list[Any], over: dict[str, Any], path: str) -> list[Any]:
    items = list(items)
    for dotted, value in over.items():
        number, _, rest = dotted.partition(".")
        if not number.isdecimal():
            items = [overlay(item, {dotted: value}, path) for item in items]
        elif int(number) < len(items):
            items[int(number)] = overlay(items[int(number)], {rest: value} if rest else value, f"{path}{number}.")
        else:
            raise FireTrainError(f"There is no {path}{number}: the items are numbered 0 to {len(items) - 1}.")
    return items

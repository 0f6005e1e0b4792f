"""Remote addresses, and the forms in which they may be written down. An address or a command can hold a secret."""

import re
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

HIDDEN = "***"


def is_remote(address: str) -> bool:
    return address.startswith(("http://", "https://", "hf://", "pipe:"))


def shown(address: str) -> str:
    """Without a URL's password and query. Any word of a command can be a secret, so it keeps only its shard's name."""
    if address.startswith("pipe:"):
        return " ".join([f"pipe:{HIDDEN}", *re.findall(r"[\w.{}-]+\.(?:tar\.gz|tar|tgz)\b", address)[-1:]])
    if not re.match(r"[\w+.-]+://", address):
        return address
    return re.sub(r"(?s)([?#]).*", rf"\1{HIDDEN}", re.sub(r"(?<=://)[^/]*@", f"{HIDDEN}@", address, count=1))


def file_name(address: str) -> str:
    """The last part of a path or of an address, which tells nothing of who can read it, or where."""
    if address.startswith("pipe:"):
        return shown(address).partition(" ")[2] or "a stream"
    return PureWindowsPath(shown(address).removesuffix(f"?{HIDDEN}")).name  # it splits at either kind of slash


def without_secrets(values: Any) -> Any:
    """For a file in the user's own folders."""
    return _each_text(shown, values)


def anonymous(values: Any) -> Any:
    """For what other people see: each path and address is cut to its file's name."""
    return _each_text(lambda text: file_name(text) if is_remote(text) or re.search(r"[/\\]", text) else text, values)


def _each_text(change: Callable[[str], str], values: Any) -> Any:
    if isinstance(values, dict):
        return {key: _each_text(change, value) for key, value in values.items()}
    if isinstance(values, list | tuple):
        return [_each_text(change, value) for value in values]
    return change(values) if isinstance(values, str) else values

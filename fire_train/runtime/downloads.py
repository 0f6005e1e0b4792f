"""Fetch a file once into a cache, whole and right or not at all."""

import hashlib
import os
import re
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from fire_train.errors import FireTrainError
from fire_train.runtime import web
from fire_train.runtime.addresses import shown
from fire_train.runtime.files import cache_folder
from fire_train.runtime.hub import HubFile
from fire_train.runtime.terminal import progress, say, size_text
from fire_train.runtime.web import Passing, Refused

GITHUB = "https://github.com/"
PAUSES: tuple[float, ...] = (0.1, 1.0, 5.0, 20.0)  # before each retry in a row that brings no new bytes


def cached_path(url: str) -> Path:
    """Where `url` is kept in our own cache, whichever mirror serves it."""
    folder = hashlib.sha256(url.encode()).hexdigest()[:12]
    return cache_folder() / "downloads" / folder / PurePosixPath(urlsplit(url).path).name


def fetch(url: str, *, title: str, size: int | None, instead: str, sha256: str = "", mirror: str | None = None) -> Path:
    """The local copy of `url`, downloaded unless it is there already.

    `size` is announced when the server gives none. `instead` is the last sentence of any error.
    """
    target = cached_path(url)
    for kept in (target, cached_path(mirror or url)):  # release 0.2 kept a file under its mirror's address
        if kept.is_file() and not _is_text(kept):
            return kept
    on_hub, check = HubFile.at(url), _Check(sha256)
    source = mirror or (on_hub.url() if on_hub else _mirrored(url))
    try:
        if on_hub and (path := _from_hub(on_hub, title, check)):
            return path
        _download(source, target, title, size, check)
    except OSError as error:
        ours = isinstance(error, Passing | Refused)
        reason = error if ours else f"cannot write in {target.parent}: {error.strerror or error}"
        raise FireTrainError(
            f"Cannot download {title} ({target.name}): {reason}.\n  {shown(source)}\n{instead}"
        ) from error
    return target


@cache
def fetch_latest(address: str) -> Path:
    """The file at an `hf://` address, whose owner may replace it. Without an answer, the cached version serves."""
    if not (file := HubFile.at(address)):
        raise FireTrainError(f"{shown(address)} names no file. Write hf://OWNER/NAME/FILE.")

    def attempt() -> Path:
        if file.size() is None:
            raise Refused("HF_ENDPOINT is not a mirror of Hugging Face")
        return file.download(afresh=False)

    try:
        return _retrying(attempt)
    except OSError as error:
        if not (cached := file.cached()):
            raise FireTrainError(f"Cannot download {shown(address)}: {error}.") from error
        say(f"Using the cached {cached.name}, as {error}")
        return cached


def _mirrored(url: str) -> str:
    mirror = os.environ.get("FIRE_TRAIN_GITHUB_URL")
    return f"{mirror.rstrip('/')}/{url.removeprefix(GITHUB)}" if mirror and url.startswith(GITHUB) else url


def _is_text(path: Path) -> bool:
    """Weights and archives have control characters among their first bytes. Pages, JSON and placeholders have none."""
    with path.open("rb") as file:
        return not re.search(rb"[\x00-\x08]", file.read(512))


class _Check:
    """Tells a wrong file from the right one. The same wrong checksum twice is what the server really holds."""

    def __init__(self, sha256: str) -> None:
        self.expected = "" if os.environ.get("FIRE_TRAIN_CHECKSUMS") == "off" else sha256
        self.found = ""

    def __call__(self, path: Path) -> Path:
        if _is_text(path):
            raise Passing("the server sent a web page or a placeholder in place of the file")
        if self.expected:
            with path.open("rb") as file:
                before, self.found = self.found, hashlib.file_digest(file, "sha256").hexdigest()
            if self.found != self.expected:
                raise (Refused if self.found == before else Passing)(
                    f"its SHA-256 is {self.found}, but {self.expected} was expected.\n"
                    "If you trust this server, set FIRE_TRAIN_CHECKSUMS=off to use the file as it is"
                )
        return path


def _retrying[T](attempt: Callable[[], T], gained: Callable[[], int] = lambda: 0) -> T:
    """Each time that `gained()` passes its record, the pauses start again from the shortest."""
    most, pauses = gained(), iter(PAUSES)
    while True:
        try:
            return attempt()
        except Passing as failure:
            if gained() > most:
                most, pauses = gained(), iter(PAUSES)
            if (pause := next(pauses, None)) is None:
                raise
            if (pause := max(pause, failure.wait)) >= 1:
                say(f"Trying again in {pause:.0f} s, as {str(failure).splitlines()[0].rstrip('.')}")
            time.sleep(pause)


def _from_hub(file: HubFile, title: str, check: _Check) -> Path | None:
    """None if the mirror is a plain web server."""

    def attempt() -> Path | None:
        if (size := file.size()) is None:
            return None
        say(f"Downloading {title} ({size_text(size)}) into Hugging Face's cache")
        return check(file.download(afresh=file.cached() is not None))

    try:
        if cached := file.cached():
            return check(cached)
    except Passing:
        say(f"The cached copy of {title} is not the right file")
    return _retrying(attempt)


def _download(url: str, target: Path, title: str, size: int | None, check: _Check) -> None:
    from filelock import FileLock, Timeout

    def attempt() -> Path:
        _continue(url, draft, title, size)
        try:
            return check(draft)
        except Passing:
            draft.write_bytes(b"")
            raise

    target.parent.mkdir(parents=True, exist_ok=True)
    draft, lock = target.with_name(".partial"), FileLock(target.with_name(".lock"))
    try:
        held = lock.acquire(timeout=2)
    except Timeout:
        say(f"Waiting for another process to download {title}")
        held = lock.acquire()
    with held:
        if not target.is_file() or _is_text(target):
            draft.touch()
            _retrying(attempt, partial(os.path.getsize, draft))
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(target)


def _continue(url: str, draft: Path, title: str, size: int | None) -> None:
    """Complete `draft` with one request. It starts afresh unless the server can resume the same version."""
    import requests

    version, have, headers = draft.with_name(".version"), draft.stat().st_size, {}
    if have and version.is_file():
        headers["Range"] = f"bytes={have - 1}-"  # one byte back, so that a complete draft is a valid range too
        headers["If-Range"] = version.read_text()
    try:
        with web.get(url, headers) as reply:
            if reply.status_code not in (200, 206):
                raise web.failure_of(reply)
            done = have - 1 if reply.status_code == 206 else 0
            length = reply.headers.get("Content-Length", "")
            total = done + int(length) if length.isdigit() else size
            with draft.open("rb+") as file:
                file.truncate(file.seek(done))
                version.unlink(missing_ok=True)
                if tag := reply.headers.get("ETag") or reply.headers.get("Last-Modified"):
                    version.write_text(tag)
                amount = f" ({size_text(total)})" if total else ""
                say(f"{'Resuming' if done else 'Downloading'} {title}{amount} into {draft.parent}")
                with progress("MB", max((total or 0) // 10**6, 1), done // 10**6) as advance:
                    for chunk in reply.iter_content(1 << 16):
                        before, done = done, done + file.write(chunk)
                        if total and done // 10**6 > before // 10**6:
                            advance(done // 10**6 - before // 10**6)
            marks_its_end = length or "chunked" in reply.headers.get("Transfer-Encoding", "")
            if not marks_its_end and size and done < size:
                raise Passing(f"the server stopped after {size_text(done)} of {size_text(size)}")
    except requests.RequestException as error:
        if got := draft.stat().st_size:
            raise Passing(f"the connection was lost after {size_text(got)} ({type(error).__name__})") from error
        raise Refused(f"the server cannot be reached ({type(error).__name__})") from error  # being offline fails fast

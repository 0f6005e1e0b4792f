"""Fetch a file once into the cache, whole or not at all."""

import hashlib
import os
import time
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from fire_train.errors import FireTrainError
from fire_train.runtime.files import cache_folder
from fire_train.runtime.terminal import progress, say, size_text

MIRRORS = {"https://huggingface.co/": "HF_ENDPOINT", "https://github.com/": "FIRE_TRAIN_GITHUB_URL"}
CONNECT_SECONDS, SILENCE_SECONDS = 5.0, 30.0
PAUSES: tuple[float, ...] = (0.1, 1.0, 5.0, 20.0)  # before each retry in a row that brings no new bytes


class _Failed(Exception):
    """Why a download stopped, as a clause."""


class _Interrupted(_Failed):
    """A failure that another attempt may get past."""


def hub_url(repository: str, name: str) -> str:
    """The address of a file on Hugging Face, for `fetch`. A data set's repository starts with `datasets/`."""
    return f"https://huggingface.co/{repository}/resolve/main/{name}"


def cached_path(url: str) -> Path:
    """Where `fetch` keeps `url`, whichever mirror serves it."""
    folder = hashlib.sha256(url.encode()).hexdigest()[:12]
    return cache_folder() / "downloads" / folder / PurePosixPath(urlsplit(url).path).name


def fetch(url: str, *, title: str, size: int | None, instead: str) -> Path:
    """The local copy of `url`, downloaded unless it is there already.

    `size` is announced when the server gives none. `instead` is the last sentence of any error.
    """
    target = cached_path(url)
    if target.is_file():
        return target

    from filelock import FileLock, Timeout

    source = _mirrored(url)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(target.with_name(".lock"))
        try:
            held = lock.acquire(timeout=2)
        except Timeout:
            say(f"Waiting for another process to download {title}")
            held = lock.acquire()
        with held:
            if not target.is_file():
                _download(source, target, title, size)
    except (_Failed, OSError) as error:
        reason = error if isinstance(error, _Failed) else f"cannot write in {target.parent}: {error.strerror or error}"
        raise FireTrainError(f"Cannot download {title} ({target.name}): {reason}.\n  {source}\n{instead}") from error
    return target


def _mirrored(url: str) -> str:
    for site, variable in MIRRORS.items():
        if url.startswith(site) and (mirror := os.environ.get(variable)):
            return f"{mirror.rstrip('/')}/{url.removeprefix(site)}"
    return url


def _download(url: str, target: Path, title: str, size: int | None) -> None:
    draft = target.with_name(".partial")
    draft.touch()
    most, pauses = draft.stat().st_size, iter(PAUSES[:0])  # a server that has sent nothing yet gets no second try
    while True:
        try:
            _continue(url, draft, title, size)
            break
        except _Interrupted:
            if draft.stat().st_size > most:
                most, pauses = draft.stat().st_size, iter(PAUSES)
            if (pause := next(pauses, None)) is None:
                raise
            time.sleep(pause)
    with draft.open("rb+") as file:
        start = file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
        os.fsync(file.fileno())
    if not start or start.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"version https://git-lfs")):
        draft.unlink()
        raise _Failed("the server sent a web page or a placeholder in place of the file")
    draft.replace(target)


def _continue(url: str, draft: Path, title: str, size: int | None) -> None:
    """Complete `draft` with one request. It starts afresh unless the server can resume the same version."""
    import requests

    version, have = draft.with_name(".version"), draft.stat().st_size
    headers = {"Accept-Encoding": "identity"}
    if have and version.is_file():
        headers["Range"] = f"bytes={have - 1}-"  # one byte back, so that a complete draft is a valid range too
        headers["If-Range"] = version.read_text()
    try:
        with requests.get(url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, SILENCE_SECONDS)) as reply:
            if reply.status_code not in (200, 206):
                passing = reply.status_code >= 500 or reply.status_code == 429
                raise (_Interrupted if passing else _Failed)(f"the server answered {reply.status_code} {reply.reason}")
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
                raise _Interrupted(f"the server stopped after {size_text(done)} of {size_text(size)}")
    except requests.RequestException as error:
        got = draft.stat().st_size
        reason = f"the connection was lost after {size_text(got)}" if got else "the server cannot be reached"
        raise _Interrupted(f"{reason} ({type(error).__name__})") from error

"""The encoded images in a file: an image, a WebDataset shard or a zip, here or behind a connection that may drop."""

import re
import tarfile
import time
import zipfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from fire_train.errors import FireTrainError
from fire_train.images.files import MAX_FILE_BYTES, read_bytes
from fire_train.images.finding import is_clutter, is_image
from fire_train.runtime import web
from fire_train.runtime.addresses import file_name, is_remote, shown
from fire_train.runtime.hub import LOG_IN, HubFile
from fire_train.runtime.terminal import say

PAUSES = (0.1, 0.5, 2.0, 10.0, 30.0, 60.0)  # before each retry in a row that brings no new bytes
MOST_KINDS_NAMED = 10

Encoded = tuple[str, bytes]
_kinds_named: set[str] = set()  # of annotations; a stream meets each again and again


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def is_archive(name: str) -> bool:
    return is_tar(name) or name.lower().endswith(".zip")


def images_in(address: str, name: str, retries: int | None = None) -> Generator[Encoded, None, None]:
    """The name and bytes of each image at `address`. Names start with `name`, or with a remote shard's own."""
    if not is_remote(address) and not is_archive(address):
        yield name, read_bytes(address)
        return
    try:
        if is_remote(address):
            with closing(_Resuming(address, PAUSES[:retries])) as stream:
                yield from _tar_images(stream, file_name(address))
        elif is_tar(address):
            with Path(address).open("rb") as file:
                yield from _tar_images(file, name)
        else:
            with zipfile.ZipFile(address) as archive:
                for member in archive.infolist():
                    if _wanted(member.filename, member.file_size):
                        yield f"{name}/{member.filename}", archive.read(member)
    except (OSError, EOFError, RuntimeError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or (error.args or [error])[0]  # webdataset appends its own notes
        raise FireTrainError(
            f"Cannot read the shard {shown(address)}: {reason}.\nMend or replace it, or leave it out of data=."
        ) from error


def _wanted(name: str, size: int) -> bool:
    wanted = is_image(name) and not is_clutter(name)
    if wanted and size > MAX_FILE_BYTES:
        raise OSError(f"{name} is over the limit of {MAX_FILE_BYTES // 10**9} GB for an image file")
    return wanted


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a missing or damaged header for the end of the archive, and would drop the rest silently."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError("it is cut short, damaged or not a tar file") from error


def _tar_images(file: Any, shard: str) -> Iterator[Encoded]:
    """webdataset groups the members. Its own reader is not used, as it takes a shard that is cut short for whole."""
    from webdataset.tariterators import group_by_keys

    with tarfile.open(fileobj=file, mode="r|*", tarinfo=_StrictHeader, bufsize=1 << 16) as archive:
        members = (
            {"fname": member.name, "data": archive.extractfile(member).read(), "__url__": shard}  # type: ignore[union-attr]
            for member in archive
            if member.isfile() and _wanted(member.name, member.size)
        )
        for sample in group_by_keys(members, keys=_key_and_ending, lcase=False):
            key, endings = sample["__key__"], [ending for ending in sample if ending.startswith(".")]
            plain = [ending for ending in endings if ending.count(".") == 1]
            for ending in endings:
                if ending in plain or not plain:
                    yield f"{shard}/{key}{ending}", sample[ending]
                elif ending not in _kinds_named and len(_kinds_named) < MOST_KINDS_NAMED:
                    _kinds_named.add(ending)
                    say(f"Passed over {key}{ending} and its like in the shards, as an annotation of {key}{plain[0]}")


def _key_and_ending(name: str) -> tuple[str, str]:
    """`7.depth.png` belongs to the sample `7`, as in WebDataset. `scan.001.png` is a numbered image of its own."""
    ending = re.findall(r"(?:\.[^\W\d][^./]*)+$", name)[0]
    return name.removesuffix(ending), ending


class _Resuming:
    """A remote shard as a stream that reconnects and carries on from the same byte.

    `tarfile` stops at the archive's end marker, so a read that finds the end of the stream is a failure too.
    """

    def __init__(self, address: str, pauses: Sequence[float]) -> None:
        self.address, self.pauses = address, pauses
        self.stream: Any = None
        self.delivered = self.position = 0

    def read(self, size: int) -> bytes:
        from urllib3.exceptions import HTTPError

        for pause in (*self.pauses, None):
            try:
                if self.stream is None:
                    self._connect()
                while data := self.stream.read(min(self.delivered - self.position, 1 << 20) or size):
                    self.position += len(data)
                    if self.position > self.delivered:
                        self.delivered = self.position
                        return data
                failure = web.Passing(f"it ends early, after {self.position:,} bytes")
            except web.Refused:
                raise
            except (OSError, HTTPError) as error:
                failure = error if isinstance(error, web.Passing) else web.Passing(self._explain())
            self.close()
            if pause is not None:
                time.sleep(max(pause, failure.wait))
        raise OSError(f"{failure} ({len(self.pauses) + 1} tries)")

    def _connect(self) -> None:
        self.position, on_hub = 0, HubFile.at(self.address)
        if self.address.startswith("pipe:"):
            from webdataset import gopen

            self.stream = gopen(self.address)
            return
        if on_hub and (cached := on_hub.cached()):
            self.stream = cached.open("rb")
            return
        url, headers = (on_hub.url(), on_hub.headers()) if on_hub else (self.address, {})
        reply = web.get(url, headers | ({"Range": f"bytes={self.delivered}-"} if self.delivered else {}))
        self.stream, status = reply.raw, reply.status_code
        if status == 416:
            raise web.Refused(f"it ends early, after {self.delivered:,} bytes")
        if on_hub and status in (401, 403):
            raise web.Refused(f"{web.failure_of(reply)}; {LOG_IN}")
        if status not in (200, 206):
            raise web.failure_of(reply)
        self.position = self.delivered if status == 206 else 0

    def _explain(self) -> str:
        """In our own words, since a library's would quote the address."""
        if self.address.startswith("pipe:"):
            return "the command failed"
        return f"the connection was lost after {self.delivered:,} bytes" if self.delivered else "there is no answer"

    def close(self) -> None:
        if self.stream is not None:
            with suppress(OSError):  # a command that is cut off reports a failure
                self.stream.close()
            self.stream = None

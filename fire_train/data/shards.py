"""The encoded images in a file: an image, a WebDataset shard or a zip, here or behind a connection that may drop."""

import itertools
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

PAUSES = (0.1, 0.5, 2.0, 10.0, 30.0, 60.0)  # before each retry in a row that brings no new bytes
TIMEOUTS = (10.0, 60.0)  # to connect, and between bytes
MAX_SAMPLE_MEMBERS = 16

Encoded = tuple[str, bytes]


def is_remote(address: str) -> bool:
    return address.startswith(("http://", "https://", "pipe:"))


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def is_archive(name: str) -> bool:
    return is_tar(name) or name.lower().endswith(".zip")


def shown(address: str) -> str:
    """An address without the password or signed query that it may carry."""
    return re.sub(r"(?<=://)[^/@\s]*@|\?\S*", "", address) if is_remote(address) else address


def images_in(address: str, name: str, retries: int | None = None) -> Generator[Encoded, None, None]:
    """The name and bytes of each image at `address`. Names start with `name`."""
    if not is_remote(address) and not is_archive(address):
        yield name, read_bytes(address)
        return
    try:
        if is_remote(address):
            with closing(_Resuming(address, PAUSES[:retries])) as stream:
                yield from _tar_images(stream, shown(name))
        elif is_tar(address):
            with Path(address).open("rb") as file:
                yield from _tar_images(file, name)
        else:
            with zipfile.ZipFile(address) as archive:
                for member in archive.infolist():
                    if _wanted(member.filename, member.file_size):
                        yield f"{name}/{member.filename}", archive.read(member)
    except (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise FireTrainError(
            f"Cannot read the shard {shown(address)}: {getattr(error, 'strerror', None) or error}.\n"
            "Mend or replace it, or leave it out of data=."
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
    with tarfile.open(fileobj=file, mode="r|*", tarinfo=_StrictHeader, bufsize=1 << 16) as archive:
        members = (
            (member.name, archive.extractfile(member).read())  # type: ignore[union-attr]
            for member in archive
            if member.isfile() and _wanted(member.name, member.size)
        )
        # In WebDataset a sample's key ends at the first dot, and `7.depth.png` beside `7.jpg` is an annotation.
        for key, group in itertools.groupby(members, lambda member: re.sub(r"\.[^/]*$", "", member[0])):
            sample = list(itertools.islice(group, MAX_SAMPLE_MEMBERS))
            plain = [member for member in sample if member[0].rpartition(".")[0] == key]
            for name, data in itertools.chain(plain or sample, group):
                yield f"{shard}/{name}", data


class _Refused(OSError):
    """An answer that asking again will not change."""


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
                reason = f"it ends early, after {self.position:,} bytes"
            except _Refused:
                raise
            except (OSError, HTTPError) as error:
                reason = self._explain(error)
            self.close()
            if pause is not None:
                time.sleep(pause)
        raise OSError(f"{reason} ({len(self.pauses) + 1} tries)")

    def _connect(self) -> None:
        self.position = 0
        if self.address.startswith("pipe:"):
            from webdataset import gopen

            self.stream = gopen(self.address)
            return
        import requests

        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={self.delivered}-"} if self.delivered else {})
        reply = requests.get(self.address, headers=headers, stream=True, timeout=TIMEOUTS)
        self.stream, status = reply.raw, reply.status_code
        if status == 416:
            raise _Refused(f"it ends early, after {self.delivered:,} bytes")
        if status not in (200, 206):
            passing = status >= 500 or status in (408, 429)
            raise (ConnectionError if passing else _Refused)(f"the server answered {status} {reply.reason}")
        self.position = self.delivered if status == 206 else 0

    def _explain(self, error: Exception) -> str:
        if self.address.startswith("pipe:"):
            return "the command failed"
        if type(error) is ConnectionError:
            return str(error)
        return f"the connection was lost after {self.delivered:,} bytes" if self.delivered else "there is no answer"

    def close(self) -> None:
        if self.stream is not None:
            with suppress(OSError):  # a command that is cut off reports a failure
                self.stream.close()
            self.stream = None

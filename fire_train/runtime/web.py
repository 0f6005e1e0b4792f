"""One HTTP request, and whether a failure is worth another try."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

TIMEOUTS = (10.0, 60.0)  # to connect, and between bytes
LONGEST_WAIT = 300.0  # that a server may ask for


class Refused(OSError):
    """An answer that asking again will not change. Its text is a clause."""


class Passing(OSError):
    """A failure that another try may get past, after at least `wait` seconds. Its text is a clause."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


def failure_of(reply: Any) -> OSError:
    """What a reply with an error's status means."""
    from http.client import responses

    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    status, wait = reply.status_code, 0.0
    reason = f"the server answered {status} {responses.get(status, '')}".strip()
    if status not in (408, 429) and (status < 500 or status == 501):
        return Refused(reason)
    with suppress(InvalidHeader):
        wait = Retry().parse_retry_after(reply.headers.get("Retry-After", "0"))
    return Passing(reason, min(wait, LONGEST_WAIT))


def get(url: str, headers: Mapping[str, str]) -> Any:
    """A reply whose body is still to be read. A redirection to another host drops the `Authorization` header."""
    import requests

    return requests.get(url, headers={"Accept-Encoding": "identity", **headers}, stream=True, timeout=TIMEOUTS)

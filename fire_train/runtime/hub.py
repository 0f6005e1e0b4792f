"""Files on the Hugging Face Hub, through huggingface_hub: its cache, its token, its mirror and its offline mode."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fire_train.runtime.web import Passing, Refused, failure_of

SITE = "https://huggingface.co/"
_REPOSITORY = r"(?:(?P<kind>dataset|space|model)s/)?+(?P<repository>[^/@]+/[^/@]+)"
_FORMS = (
    rf"hf://{_REPOSITORY}(?:@(?P<revision>refs/(?:pr|convert)/\w+|[^/]+))?/(?P<name>.+)",
    rf"{re.escape(SITE)}{_REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<name>[^?#]+)(?:\?download=true)?",
)
LOG_IN = "if the repository is private or gated, set HF_TOKEN or run `hf auth login`"
LONGEST_WAIT = 86_400  # seconds


def hub_url(repository: str, name: str) -> str:
    return f"{SITE}{repository}/resolve/main/{name}"


@dataclass(frozen=True)
class HubFile:
    keys: dict[str, Any]  # as huggingface_hub's functions take them

    @classmethod
    def at(cls, address: str) -> "HubFile | None":
        """The file that an `hf://` address or one on the Hub's site names, if it names one."""
        if not (found := next(filter(None, (re.fullmatch(form, address) for form in _FORMS)), None)):
            return None
        place = {"repo_id": found["repository"], "repo_type": found["kind"], "filename": unquote(found["name"])}
        return cls({**place, "revision": unquote(found["revision"] or "main")})

    def cached(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        return Path(path) if isinstance(path := try_to_load_from_cache(**self.keys), str) else None

    def url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(**self.keys)

    def headers(self) -> dict[str, str]:
        """For a request of our own. They hold the user's token, if there is one."""
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers

        if constants.HF_HUB_OFFLINE:
            raise Refused("it is not in the cache, and HF_HUB_OFFLINE is set")
        return build_hf_headers()

    def size(self) -> int | None:
        """One quick request. None means that the mirror is a plain web server, which huggingface_hub cannot use."""
        from huggingface_hub import constants, get_hf_file_metadata

        _limit_timeouts()
        headers = self.headers()
        try:
            metadata = get_hf_file_metadata(self.url(), headers=headers, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            if getattr(_reply_in(error), "status_code", None) in (405, 501):
                return None
            raise _explained(error) or Refused(f"the server cannot be reached ({type(error).__name__})") from error
        return metadata.size if metadata.commit_hash else None

    def download(self, afresh: bool) -> Path:
        """Into the Hub's cache, unless that has the latest version and it is not wanted `afresh`."""
        from huggingface_hub import hf_hub_download

        _limit_timeouts()
        try:
            return Path(hf_hub_download(**self.keys, force_download=afresh))
        except Exception as error:
            raise _explained(error) or Passing(f"the transfer failed ({type(error).__name__})") from error


def _limit_timeouts() -> None:
    """Guides to mirrors have users set timeouts of decades, but httpcore2 cannot connect with one above 24 days.

    The user's setting overrides huggingface_hub's arguments, so it is limited where that library keeps it.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, LONGEST_WAIT)


def _reply_in(error: BaseException) -> Any:
    reply = getattr(error, "response", None)
    return getattr(error.__cause__, "response", None) if reply is None else reply


def _explained(error: Exception) -> OSError | None:
    """The kinds of error differ between huggingface_hub's releases, but all of them carry the server's reply."""
    if (reply := _reply_in(error)) is not None:
        return Refused(f"{failure_of(reply)}; {LOG_IN}") if reply.status_code in (401, 403) else failure_of(reply)
    if isinstance(error, OSError) and error.errno:
        return Refused(f"cannot write in Hugging Face's cache, which HF_HOME places: {error.strerror}")
    return None

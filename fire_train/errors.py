"""The one exception that users are meant to see."""

import difflib
from collections.abc import Iterable


class FireTrainError(Exception):
    """A fault that the user can mend. The message says what is wrong, what was found and what to do.

    The command line prints it without a traceback.
    """

    exit_code = 1


class Interrupted(FireTrainError):
    """A signal ended the command after it had saved its work."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice most like `word`."""
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word.lower(), choice.lower()).ratio())


def some(names: Iterable[object], most: int = 3) -> str:
    """The first few names and a count of the rest, for a message that must stay short."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest

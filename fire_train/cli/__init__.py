"""The command line. It imports little until a verb has checked its arguments."""

import io
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from fire_train.errors import FireTrainError, Interrupted, nearest
from fire_train.runtime.cores import making_room_for_neighbours
from fire_train.runtime.failures import leave_job
from fire_train.runtime.process import is_out_of_memory, prepare_process

VERBS = {
    "train": ("[train] recipe=NAME [key=value ...]", "train a prior, export its bundle and prove it in FiRe"),
    "eval": ("eval prior=BUNDLE images=FOLDER [key=value ...]", "score priors and baselines on the same measurements"),
    "tune": (
        "tune prior=BUNDLE images=FOLDER [key=value ...]",
        "find a solver's settings, and store them in the bundle",
    ),
    "restore": (
        "restore IMAGE prior=BUNDLE problem=NAME [key=value ...]",
        "restore your own image, or a folder of them",
    ),
    "diagnose": ("diagnose prior=BUNDLE images=FOLDER [key=value ...]", "drift, distance map and sweeps of a prior"),
    "import": ("import WEIGHTS degradation=NAME out=BUNDLE", "make a prior of a pretrained network"),
    "export": ("export BUNDLE out=FILE", "write a plain state dict with the upstream keys"),
    "pack": ("pack FOLDER ... out=FOLDER", "write images as WebDataset shards"),
    "inspect": ("inspect BUNDLE", "print what a bundle holds"),
    "recipes": ("recipes [NAME]", "list the recipes, or print one to copy"),
}
OPTIONS = """Options:
  --dry-run       check the configuration and print it, resolved
  --plugin FILE   add the networks and degradations that a Python file registers
  --help          with a verb, list its keys"""
COMPUTING_VERBS = ("train", "eval", "tune", "restore", "diagnose")
PEER_LOST = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    prepare_process()
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except BaseException as error:
        if (code := _report(error)) is None:
            raise
        if not isinstance(error, Interrupted):  # the ranks agree on that, and all end in order
            leave_job(code)
        return code
    return 0


def _report(error: BaseException) -> int | None:
    """Explain a failure and give its exit code. None is for one of our own, whose traceback is needed."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "0"
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    if isinstance(error, FireTrainError):
        message, code = str(error) if rank == "0" else f"Rank {rank}: {error}", error.exit_code
    elif isinstance(error, KeyboardInterrupt):
        message, code = "Interrupted. Run the same command to go on.", 130
    elif is_out_of_memory(error):
        message, code = "Out of memory. In training, lower micro_batch; in evaluation, use smaller images.", 1
    elif isinstance(error, RuntimeError) and any(sign in str(error) for sign in PEER_LOST):
        message, code = f"Rank {rank} stops, because another rank has ended.", 1
    else:
        return None
    print(message, file=sys.stderr)
    return code


def _dispatch(words: list[str]) -> None:
    flags, plugins, rest = set(), [], []
    while words:
        word = words.pop(0)
        if word == "--plugin" and words:
            plugins.append(words.pop(0))
        elif word.startswith("--plugin="):
            plugins.append(word.partition("=")[2])
        elif word in ("--dry-run", "--help", "-h", "--version"):
            flags.add(word)
        elif word.startswith("--"):
            raise FireTrainError(f"Unknown option {word}. Keys are written key=value, with no dashes.\n{OPTIONS}")
        else:
            rest.append(word)
    if "--version" in flags:
        from fire_train import __version__

        return print(f"fire-train {__version__}")
    if not rest:
        verbs = "\n".join(f"  {verb:<10}{summary}" for verb, (_, summary) in VERBS.items())
        return print(
            f"Usage: fire-train VERB [key=value ...]\n\n{verbs}\n\n{OPTIONS}\n\n"
            "To try it: fire-train recipe=restormer_gauss preset=demo"
        )
    verb = "train" if "=" in rest[0] else rest.pop(0)
    if verb not in VERBS:
        raise FireTrainError(
            f"There is no verb {verb}. Did you mean {nearest(verb, VERBS)}? To train, write recipe=NAME."
        )

    computes = verb in COMPUTING_VERBS and not flags and "torch" not in sys.modules
    # A resumed run must add up in the same order, and Lightning shares the threads among devices=N itself.
    fewer_threads = verb != "train" and not any(word.startswith("devices=") for word in rest)
    with making_room_for_neighbours(fewer_threads) if computes else nullcontext():
        from fire_train.cli import verbs as actions
        from fire_train.registry import load_plugin

    for plugin in plugins:
        load_plugin(Path(plugin).expanduser())
    if flags & {"--help", "-h"}:
        from fire_train.cli.help import verb_help

        return print(verb_help(verb, *VERBS[verb]))
    return getattr(actions, f"run_{verb}")(rest, "--dry-run" in flags)

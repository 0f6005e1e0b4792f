"""Sharing the cores with other programs. Threads wait for each other at every small operation, so one that has to
share its core holds up all the rest."""

import os

SECONDS_TO_LOOK = 0.1


def busy_and_usual_cores() -> tuple[int, int]:
    """How many of this process's cores are at work already, and how many threads torch would start on them."""
    import psutil

    loads = psutil.cpu_percent(SECONDS_TO_LOOK, percpu=True)
    own = [core for core in getattr(os, "sched_getaffinity", lambda _: range(len(loads)))(0) if core < len(loads)]
    physical = (psutil.cpu_count(logical=False) or len(loads)) / len(loads)
    return round(sum(loads[core] for core in own) / 100), max(round(len(own) * physical), 1)


def make_room_for_neighbours(fewer_threads: bool) -> None:
    """Takes effect only before torch is imported, and never overrules the user's own settings.

    Fewer threads help most, but change the order of sums. Threads that sleep while they wait change no bit.
    """
    if {"OMP_NUM_THREADS", "OMP_WAIT_POLICY"} & set(os.environ):
        return
    busy, usual = busy_and_usual_cores()
    if busy and fewer_threads:
        os.environ["OMP_NUM_THREADS"] = str(max(usual - busy, 1))
    elif busy:
        os.environ["OMP_WAIT_POLICY"] = "passive"

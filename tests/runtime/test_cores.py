import os
import sys
from unittest import mock

import psutil
import pytest

from fire_train.cli import main, verbs


@pytest.mark.parametrize(
    ("words", "loads", "given", "expected"),
    [
        (["eval"], [100, 90, 5, 0, 100], {}, {"OMP_NUM_THREADS": "2"}),
        (["eval"], [100, 100, 100, 100, 100], {}, {"OMP_NUM_THREADS": "1"}),
        (["eval"], [10, 0, 5, 0, 100], {}, {}),
        (["eval"], [100, 90, 5, 0, 100], {"OMP_NUM_THREADS": "4"}, {"OMP_NUM_THREADS": "4"}),
        (["train"], [100, 90, 5, 0, 100], {}, {"OMP_WAIT_POLICY": "passive"}),
    ],
)
def test_a_command_makes_room_only_for_neighbours_on_its_own_cores(words, loads, given, expected, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: loads)
    monkeypatch.setattr(psutil, "cpu_count", lambda **_: len(loads))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(verbs, f"run_{words[0]}", lambda *_: None)
    monkeypatch.delitem(sys.modules, "torch")
    with mock.patch.dict(os.environ, given, clear=True):
        assert main(words) == 0
        assert os.environ == expected

import pytest
import torch
from support import TINY, refusal

from fire_train.training import run as training


class Started(Exception):
    pass


@pytest.mark.parametrize(
    ("keys", "refused"),
    [
        (["accelerator=auto", "steps=1e9"], True),
        (["accelerator=cpu", "steps=1e9"], False),
        (["accelerator=auto", "steps=100000"], False),
    ],
)
def test_days_on_a_cpu_must_be_asked_for_before_the_data_is_fetched(keys, refused, tmp_path, monkeypatch, capsys):
    def open_data(*_, **__):
        raise Started

    monkeypatch.setattr(training, "open_data", open_data)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    words = [*TINY, "data=div2k", f"out={tmp_path}", *keys]
    if refused:
        assert "add accelerator=cpu" in refusal(capsys, *words)
    else:
        with pytest.raises(Started):
            refusal(capsys, *words)

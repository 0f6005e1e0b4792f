import re
from pathlib import Path

import pytest
import torch
from published_forms import publish, serving

from fire_train.errors import FireTrainError
from fire_train.weights.files import read_weights
from fire_train.weights.published import PUBLISHED, fetch_published


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_name_is_fetched_once_and_read(name, tmp_path):
    tensors = {"model.1.weight": torch.rand(2, 3), "model.1.bias": torch.rand(2)}
    publish(tmp_path, name, tensors)
    with serving(tmp_path) as server:
        for _ in range(2):
            torch.testing.assert_close(read_weights(fetch_published(name, "")), tensors)
    assert len(server.requests) == 1


def test_a_failure_names_the_file_and_the_way_out(tmp_path):
    with serving(tmp_path), pytest.raises(FireTrainError, match=r"(?s)big-lama\.zip.*Try preset=demo\.$"):
        fetch_published("big_lama", "Try preset=demo.")


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(FireTrainError, match="Did you mean big_lama"):
        fetch_published("big-lama", "")


def test_the_manual_gives_each_file_and_licence():
    lines = (Path(__file__).parents[2] / "docs/weights.md").read_text().splitlines()
    for name, weights in PUBLISHED.items():
        row = next(line for line in lines if line.startswith(f"| `{name}`"))
        assert weights.url.rpartition("/")[2] in row
        network = re.match(r"[A-Za-z]+", row.split(" | ")[1])[0]
        terms = next(line for line in lines if line.startswith(f"| {network} |"))
        assert all(licence.partition(" (")[0] in terms for licence in weights.licence.split("; earlier revisions "))

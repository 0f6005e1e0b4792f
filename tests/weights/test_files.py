import io
import os
import pickle
import zipfile
from functools import partial
from pathlib import Path

import published_forms as forms
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fire_train.errors import FireTrainError
from fire_train.weights import files as weights
from fire_train.weights.exporting import write_state_dict
from fire_train.weights.files import load_weights, read_weights


def network():
    return nn.ModuleDict({"model": nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))})


TENSORS = dict(network().state_dict())
WRITERS = {
    "legacy": forms.write_plain,
    "params": forms.write_params,
    "lightning": forms.write_lightning_checkpoint,
    "legacy lightning": partial(forms.write_lightning_checkpoint, _use_new_zipfile_serialization=False),
    "protocol 4": partial(forms.write_lightning_checkpoint, pickle_protocol=4),
    "zip": forms.write_lama_zip,
    "torchscript": forms.write_torchscript,
    "safetensors": safetensors.torch.save_file,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "poids é (1).dat"


def assert_same(found, expected=TENSORS):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_is_known_by_its_content_and_refused_when_cut(form, path):
    WRITERS[form](TENSORS, path)
    assert_same(read_weights(path))
    content = path.read_bytes()
    for length in (20, len(content) // 2, len(content) - 3):
        path.write_bytes(content[:length])
        with pytest.raises(FireTrainError, match="truncated"):
            read_weights(path)


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "generator.", "model.generator.", "model.", "net."]
)
def test_prefixes_are_stripped(prefix, path):
    assert_same(read_weights(forms.write_params({prefix + key: t for key, t in TENSORS.items()}, path)))


@pytest.mark.parametrize("key", ["params_ema", "state_dict", "model", "anything"])
def test_the_network_is_found_in_a_checkpoint(key, path):
    others = {"params": network().state_dict()} if key == "params_ema" else {}
    torch.save({"epoch": 3, **others, key: TENSORS}, path)
    assert_same(read_weights(path))


def test_two_networks_are_not_guessed_between(path):
    torch.save({"teacher": TENSORS, "student": TENSORS}, path)
    with pytest.raises(FireTrainError, match="teacher, student"):
        read_weights(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_whole_modules_views_and_types_read_as_torch_wrote_them(zipped, path):
    module, base = network().to(memory_format=torch.channels_last), torch.rand(6, 5)
    views = {"a": base[2:, 1:].T, "b": base[1], "c": base.bfloat16(), "d": base.half(), "e": base > 0.5, "f": base[:0]}
    for saved, expected in [(module, module.state_dict()), (views, views)]:
        torch.save(saved, path, _use_new_zipfile_serialization=zipped)
        assert_same(read_weights(path), expected)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("form", ["archive", "legacy", "zip", "torchscript", "pickle"])
def test_no_code_in_a_file_runs(form, path, tmp_path):
    marker = tmp_path / "marker"
    calls = [Call(os.mkdir, str(marker)), Call(Path.touch, marker), Call(exec, f"open({str(marker)!r}, 'w').close()")]
    for call in calls:
        pickle.loads(pickle.dumps(call))
        (marker.rmdir if marker.is_dir() else marker.unlink)()  # so each would work
    if form == "pickle":
        path.write_bytes(pickle.dumps(calls))
        with pytest.raises(FireTrainError, match="Python pickle"):
            read_weights(path)
    elif form == "torchscript":
        with (
            zipfile.ZipFile(forms.write_torchscript(TENSORS, tmp_path / "a.pt")) as old,
            zipfile.ZipFile(path, "w") as new,
        ):
            for name in old.namelist():
                content = pickle.dumps(calls, 2)[:-1] + pickle.POP if name.endswith(".pkl") else b""
                new.writestr(name, content + old.read(name))
        assert_same(read_weights(path))
    else:
        torch.save({"calls": calls, "state_dict": TENSORS}, path, _use_new_zipfile_serialization=form != "legacy")
        if form == "zip":
            path = archive(path, {"best.ckpt": path.read_bytes(), "__MACOSX/._best.ckpt": b""})
        assert_same(read_weights(path))
    assert not marker.exists()


def archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "directory"),
        (Path.touch, "empty"),
        (lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n" * 9), "not a weights file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "web page"),
        (lambda path: torch.save([torch.ones(3)], path), "no named tensors"),
        (lambda path: archive(path, {"a.png": b""}), "no checkpoint, only a.png"),
        (lambda path: archive(path, {"a.pth": b"", "b.pth": b""}), "a.pth, b.pth"),
        (lambda path: torch.save({"w": torch.ones(1).expand(30_000, 30_000)}, path), "memory"),
    ],
)
def test_other_files_get_a_short_error(write, words, path):
    write(path)
    with pytest.raises(FireTrainError, match=words) as caught:
        read_weights(path)
    assert str(path) in str(caught.value) and len(str(caught.value).splitlines()) == 2


def test_size_limits_hold_before_unpacking(path, monkeypatch):
    monkeypatch.setattr(weights, "FREE_BYTES", 0)
    with pytest.raises(FireTrainError, match="memory"):
        read_weights(archive(path, {"a.pth": bytes(5_000_000)}))
    monkeypatch.setattr(weights, "MOST_BYTES", 100)
    with pytest.raises(FireTrainError, match="memory"):
        read_weights(forms.write_plain(TENSORS, path))


@given(place=st.floats(0, 0.999), byte=st.integers(0, 255), form=st.sampled_from(["legacy lightning", "params"]))
def test_damage_never_gives_a_traceback(place, byte, form, tmp_path_factory):
    content = WRITERS[form](TENSORS, io.BytesIO()).getbuffer()
    content[int(place * len(content))] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.pth"
    path.write_bytes(content)
    try:
        assert all(isinstance(tensor, torch.Tensor) for tensor in read_weights(path).values())
    except FireTrainError as error:
        assert len(str(error).splitlines()) == 2


def test_half_precision_and_absent_counters_load():
    target = network()
    load_weights(target, {key: t.bfloat16() for key, t in TENSORS.items() if t.is_floating_point()}, "a.pth")
    assert_same(target.state_dict(), {key: t.bfloat16().to(t.dtype) for key, t in TENSORS.items()})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model.2.bias": None}, "1 missing: model.2.bias"),
        ({f"extra.{i}": torch.ones(1) for i in range(500)}, "500 unexpected: extra.0, extra.1, extra.2 and 497 more"),
        ({"model.2.bias": torch.ones(5)}, r"model.2.bias is \[5\], not \[3\]"),
        ({"model.2.bias": torch.full((3,), torch.nan)}, "NaN or infinite values, in model.2.bias"),
        ({"model.2.bias": torch.full((3,), 1e300, dtype=torch.float64)}, "NaN or infinite"),
    ],
)
def test_weights_that_do_not_fit_say_how_and_change_nothing(change, words):
    target = network()
    before = {key: tensor.clone() for key, tensor in target.state_dict().items()}
    with pytest.raises(FireTrainError, match=words) as caught:
        load_weights(target, {key: t for key, t in (TENSORS | change).items() if t is not None}, "a.pth")
    assert "a.pth" in str(caught.value) and len(str(caught.value).splitlines()) <= 5
    assert_same(target.state_dict(), before)


@pytest.mark.parametrize(("name", "load"), [("a.pth", torch.load), ("a.safetensors", safetensors.torch.load_file)])
def test_exported_weights_are_plain(name, load, tmp_path):
    tensors = network().to(memory_format=torch.channels_last).state_dict()
    write_state_dict(tensors, tmp_path / name)
    assert_same(load(tmp_path / name), tensors)
    assert all(tensor.is_contiguous() for tensor in load(tmp_path / name).values())
    assert list(tmp_path.iterdir()) == [tmp_path / name]

import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test reads the user's caches or reaches a real service."""
    home = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRE_TRAIN_CACHE", str(home / "fire-train"))
        patch.setenv("HF_HOME", str(home / "huggingface"))
        patch.setenv("TORCH_HOME", str(home / "torch"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(scope="session")
def testdata():
    """The public test data: Set3C, BSDS, the Levin kernels, DnCNN and sample image formats."""
    folder = os.environ.get("FIRE_TRAIN_TESTDATA")
    if not folder:
        pytest.skip("FIRE_TRAIN_TESTDATA does not name the public test data")
    return Path(folder).resolve()


@pytest.fixture
def plugins():
    """What the test registers is forgotten after it."""
    from fire_train import registry

    before = set(registry.plugin_digests)
    yield
    for kind, name in (key.split(" ", 1) for key in set(registry.plugin_digests) - before):
        (own,) = (each for each in vars(registry).values() if getattr(each, "kind", None) == kind)
        del own.options[name], own.builders[name], registry.plugin_digests[f"{kind} {name}"]


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    from support import photo_folder

    return photo_folder(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def learnt(photos, tmp_path_factory):
    """A bundle that really restores `support.picture`s: a tiny U-Net, trained on `photos`, with no solver settings."""
    from support import TINY_UNET, run

    import fire_train

    out = tmp_path_factory.mktemp("learnt")
    run(*TINY_UNET, f"data={photos}", "steps=250", "validate=false", f"out={out / 'run'}")
    prior = fire_train.load_bundle(out / "run/prior.safetensors")
    prior.stored = []
    fire_train.save_bundle(prior, out / "learnt.safetensors")
    return out / "learnt.safetensors"

"""Small inputs and command runners that many tests share."""

import ast
import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from fire_train.cells import cells_of
from fire_train.cli import main
from fire_train.config.evaluation import MethodOptions
from fire_train.config.networks import RestormerOptions
from fire_train.config.operators import NoiseOptions
from fire_train.config.overrides import narrow
from fire_train.config.problems import ProblemOptions
from fire_train.config.settings import Stored
from fire_train.degradations import build_degradation
from fire_train.images.files import write_image
from fire_train.methods import Method
from fire_train.networks.restorer import scratch_restorer
from fire_train.prior import Prior
from fire_train.weights.bundle import read_tensors, save_bundle

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "fire_train"]
TINY_NETWORK = {"width": 8, "blocks": [1, 1, 1, 1], "refinement": 0, "heads": [1, 1, 1, 1]}
TINY = [
    *("recipe=restormer_motion", "init=scratch", "patch_size=16", "batch_size=4", "lr=1e-3", "accelerator=cpu"),
    *("network.width=8", "network.blocks=[1,1,1,1]", "network.refinement=0", "network.heads=[1,1,1,1]"),
    *("validation.size=32", "validation.images=1", "validation.fire_images=1"),
    *(f"solvers.{problem}.iterations=2" for problem in ("gaussian_blur", "motion_blur", "sr4", "inpainting")),
]
TINY_UNET = [
    *("recipe=unet_cpu", "network.width=16", "network.blocks=[1]", "patch_size=32", "batch_size=4", "lr=5e-3"),
    *("accelerator=cpu", "precision=fp32"),
]


def picture(seed, height=40, width=48):
    smooth = gaussian_filter(np.random.default_rng(seed).random((height, width, 3)), (2, 2, 0))
    return (0.1 + 0.8 * (smooth - smooth.min()) / np.ptp(smooth)).astype(np.float32)


def batch(count=2, height=40, width=48):
    return torch.from_numpy(np.stack([picture(n, height, width) for n in range(count)])).permute(0, 3, 1, 2)


def photo_folder(folder, names=6, **size):
    for seed, name in enumerate([f"{n}.png" for n in range(names)] if isinstance(names, int) else names):
        write_image(folder / name, picture(seed, **size))
    return folder


def degradation(name, **keys):
    return build_degradation(narrow(NoiseOptions(noise=0), {"name": name, **keys}))


def tiny_prior(name="gaussian_blur", seed=0, **keys):
    """A small Restormer whose last layer is not zero, so that it does something."""
    restorer = scratch_restorer(RestormerOptions(**TINY_NETWORK), seed)
    with torch.no_grad():
        restorer.network.output.weight.normal_(0, 0.01, generator=torch.Generator().manual_seed(seed))
    return Prior(restorer, degradation(name, **keys)).eval()


def with_settings(prior, *entries):
    """`prior`, storing these alone. Each is the keys of a `Stored`."""
    return Prior(prior.restorer, prior.degradation, [Stored.check(entry) for entry in entries])


def plan_for(priors, problem, gray=False, **method):
    """What `eval` would run for these keys of a problem and of a method."""
    options = MethodOptions.check({"prior": ["a"] * len(priors), **method})
    return Method("a", options, priors).plan(cells_of(ProblemOptions.check(problem))[0], gray)


def write_matlab_cells(path, kernels):
    """A row of cells named `kernels`, as MATLAB 7.3 writes it: HDF5 after 512 bytes of text, with the axes reversed."""
    import h5py

    with h5py.File(path, "w", userblock_size=512) as file:
        cells = [file.create_dataset(f"#refs#/{n}", data=kernel.T).ref for n, kernel in enumerate(kernels)]
        file.create_dataset("kernels", data=np.array(cells, h5py.ref_dtype)[:, None]).attrs["MATLAB_class"] = b"cell"
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


def tiny_bundle(path, *arguments, **keys):
    save_bundle(tiny_prior(*arguments, **keys), path)
    return path


def run(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def refusal(capsys, *arguments):
    """The message of a command that must fail in a few lines."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) != 0
    message = capsys.readouterr().err
    assert "Traceback" not in message
    assert len(message.splitlines()) <= 12
    return message


def start(*arguments, command=COMMAND, env=None, **options):
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def finish(process, code=0):
    """Returns once every process of the job has ended, since each holds the output open."""
    try:
        output = process.communicate(timeout=240)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise
    assert process.returncode == code or (code is None and process.returncode != 0), output
    return output


def wait_for_step(process, out, step):
    record, deadline = out / "metrics.csv", time.monotonic() + 180
    while not (record.exists() and record.read_bytes().count(b"\n") > step):
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(path, name):
    return [float(row[name]) for row in rows(path) if row[name]]


def same_weights(first, second):
    a, b = read_tensors(first), read_tensors(second)
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def imports():
    """Each import that the package runs: the importing module, and the dotted name as a list."""

    def running(node):
        yield node
        for child in ast.iter_child_nodes(node):
            if not (isinstance(child, ast.If) and getattr(child.test, "id", "") == "TYPE_CHECKING"):
                yield from running(child)

    for path in (ROOT / "fire_train").rglob("*.py"):
        owner = ".".join(path.relative_to(ROOT / "fire_train").with_suffix("").parts)
        for node in running(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((owner, f"{node.module}.{alias.name}".split(".")) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((owner, alias.name.split(".")) for alias in node.names)

"""`fire-train restore`: from the user's files to new ones of the same depth and channels."""

import hashlib
import math
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from fire_train.config.evaluation import MethodOptions
from fire_train.config.problems import STANDARD_NOISE
from fire_train.config.restoring import RestoreConfig
from fire_train.degradations.mask_files import MaskFile
from fire_train.errors import FireTrainError, some
from fire_train.evaluation.priors import PriorShelf
from fire_train.images.files import check_writable, is_gray, read_bytes, read_pixels, write_image
from fire_train.images.finding import survey
from fire_train.images.levels import to_unit
from fire_train.images.planes import MAX_PIXELS
from fire_train.images.tensors import to_batch, to_picture
from fire_train.methods import Method, Plan
from fire_train.restoring.noise import compression_noise, estimate_noise
from fire_train.restoring.solving import for_real_images, solve_image
from fire_train.rng import Rng
from fire_train.runtime.cluster import Cluster, join_cluster
from fire_train.runtime.files import digest_of, write_text
from fire_train.runtime.terminal import progress, say

KEPT_SUFFIXES = (".png", ".tif", ".tiff")  # any other kind of file becomes a PNG, which loses nothing
STAMPS = ".restored"


def restore(config: RestoreConfig) -> list[Path]:
    """Returns the restored files. Everything that can be checked is, before the first is solved."""
    cluster, source = join_cluster(config), config.source
    options = MethodOptions.check({"prior": config.prior, "solver": config.solver})
    label = " + ".join(prior.label for prior in config.prior)
    method = PriorShelf({}, cluster.device, config.precision).method(label, options)
    usual = for_real_images(method.plan(config.problem.at_noise(STANDARD_NOISE)))
    files, depths = {}, {}
    for name, path, pixels in survey([source], config.white_level):
        _check_input(path, pixels, usual)
        files[name], depths[name] = path, 8 * pixels.itemsize
    out = config.out or source.with_name(
        f"{source.name}-restored" if source.is_dir() else f"{source.stem}-restored{_suffix(source.name)}"
    )
    targets = _targets(source, out, list(files))
    settings = [usual.digest, config.model_dump(mode="json", include={"problem", "tile", "seed", "white_level"})]
    stamps = {
        name: (out / STAMPS / digest_of(name), digest_of([settings, hashlib.sha256(read_bytes(path)).hexdigest()]))
        for name, path in files.items()
        if source.is_dir()
    }
    done = {name for name, (file, text) in stamps.items() if file.exists() and file.read_text() == text}
    for name, target in targets.items():
        check_writable(target, depths[name])
    gather = cluster.launch()
    left = gather([name for name in files if not (name in done and targets[name].exists())])[0]
    if taken := gather([targets[name] for name in left if targets[name].exists()])[0]:
        raise FireTrainError(f"Restoring would overwrite {some(taken)}. Name another out=, or delete what is there.")
    if len(left) < len(files):
        say(f"{len(files) - len(left):,} of {len(files):,} images are restored already")
    for name in left[cluster.rank :: cluster.size]:
        if name in stamps:
            write_text(*stamps[name])
        _restore_file(name, files[name], targets[name], method, usual, config, cluster)
    gather(None)
    say(f"Restored: {next(iter(targets.values())) if source.is_file() else out}")
    return list(targets.values())


def _suffix(name: str) -> str:
    return suffix if (suffix := Path(name).suffix).lower() in KEPT_SUFFIXES else ".png"


def _targets(source: Path, out: Path, names: list[str]) -> dict[str, Path]:
    if source.is_file() and not out.is_dir():
        if out.exists() and out.samefile(source):
            raise FireTrainError("out is the input itself, which is never overwritten. Name a new file.")
        return {names[0]: out}
    if out.resolve().is_relative_to(source.resolve()):
        raise FireTrainError(f"out is inside {source}, so a later run would restore the results. Choose another out=.")
    if out.is_file():
        raise FireTrainError(f"{source} is a folder, so out must be one too, but {out} is a file.")
    short = {name: str(Path(name).with_suffix(_suffix(name))) for name in names}
    claims = Counter(name.lower() for name in short.values())
    return {
        name: out / (short[name] if claims[short[name].lower()] == 1 or short[name] == name else f"{name}.png")
        for name in names
    }


def _check_input(path: Path, pixels: np.ndarray, plan: Plan) -> None:
    height, width = pixels.shape[:2]
    if height * width * plan.degradation.options.downscale**2 > MAX_PIXELS:
        raise FireTrainError(f"{path} would grow past {MAX_PIXELS // 10**6} megapixels. Cut it into parts.")
    if path.suffix.lower() in (".tif", ".tiff") and (pages := cv2.imcount(str(path))) > 1:
        raise FireTrainError(f"{path} is a stack of {pages} images. Save each as a file, and restore the folder.")
    if isinstance(plan.degradation, MaskFile):
        plan.degradation.check_size(height, width)


def _restore_file(
    name: str, path: Path, target: Path, method: Method, usual: Plan, config: RestoreConfig, cluster: Cluster
) -> None:
    stored = read_pixels(path)
    gray, bits, channels = is_gray(stored), 8 * stored.itemsize, stored.shape[2]
    pixels = to_unit(stored, config.white_level)[..., : 1 if gray else 3]
    if (noise := config.problem.noise) is None:
        observed = usual.degradation.observed.numpy() if isinstance(usual.degradation, MaskFile) else None
        if (noise := estimate_noise(pixels, observed)) is None:
            raise FireTrainError(
                f"{path} has too few pixels to estimate the noise from. Give problem.noise=0.01 or so."
            )
        noise = min(math.hypot(noise, compression_noise(path, gray)), 1)
        say(f"{name}: the noise is about {noise:.2g}")
    plan = for_real_images(method.plan(config.problem.at_noise(noise), gray))
    y, rng = to_batch([pixels], cluster.device), Rng.of(config.seed, ["restore"], cluster.device)
    del stored, pixels
    with progress(name, plan.iterations) as advance:
        restored = solve_image(y, plan, config.problem.boundary == "circular", config.tile, rng, advance)
    write_image(target, to_picture(restored[0].expand(channels, -1, -1)), bits, config.white_level)

"""`fire-train restore`: from the user's files to new ones of the same kind."""

import hashlib
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from fire_train.config.restoring import RestoreConfig
from fire_train.errors import FireTrainError, some
from fire_train.images.files import check_writable, open_image, planes_of, read_bytes, write_like
from fire_train.images.finding import find_images
from fire_train.images.planes import Plane
from fire_train.methods import Method
from fire_train.restoring.measurements import Instrument
from fire_train.restoring.planes import PlaneRestorer, Report
from fire_train.restoring.targets import default_out, holding, refuse_to_overwrite, targets_of
from fire_train.rng import Rng
from fire_train.runtime.cluster import join_cluster
from fire_train.runtime.files import digest_of, write_text
from fire_train.runtime.terminal import progress, say
from fire_train.weights.loading import PriorLoader

STAMPS = ".restored"
PERCENT = 100


def restore(config: RestoreConfig) -> list[Path]:
    """Returns the restored files. A file of a folder that fails is named, and the error comes after all the others."""
    cluster, source = join_cluster(config), config.source
    files = dict(find_images([str(source)]))
    targets = targets_of(source, out := config.out or default_out(source), files)
    instrument = Instrument(config.problem, Rng.of(config.seed, ["restore"], cluster.device))
    load = PriorLoader(cluster.device, config.precision)
    label = " + ".join(prior.label for prior in config.prior)
    method = Method(label, config.method(), [load(prior.name) for prior in config.prior])
    keys = config.model_dump(mode="json", include={"problem", "tile", "seed", "white_level"})
    settings, restorer = [method.plan(instrument.cell).digest, keys], PlaneRestorer(config, instrument, method)

    def stamp(name: str) -> tuple[Path, str]:
        """A file, and the text in it that tells a result of this very command from any other file."""
        content = hashlib.sha256(read_bytes(files[name])).hexdigest()
        return out / STAMPS / digest_of(name), digest_of([settings, content])

    def is_done(name: str) -> bool:
        if not (source.is_dir() and targets[name].exists()):
            return False
        file, text = stamp(name)
        return file.exists() and file.read_text() == text

    with holding(out, out / STAMPS / "lock") if source.is_dir() and not cluster.rank else nullcontext():
        gather = cluster.launch()
        left = gather([] if cluster.rank else [name for name in files if not is_done(name)])[0]
        refuse_to_overwrite(gather([targets[name] for name in left if targets[name].exists()])[0])
        if len(left) < len(files):
            say(f"{len(files) - len(left):,} of {len(files):,} images are restored already")
        failed, unsaid = [], []
        for name in left[cluster.rank :: cluster.size]:
            try:
                with holding(targets[name]):
                    refuse_to_overwrite([targets[name]] * targets[name].exists())
                    if source.is_dir():
                        write_text(*stamp(name))
                    lines = _restore_file(name, files[name], targets[name], restorer)
            except FireTrainError as error:
                if source.is_file():
                    raise
                failed.append(name)
                lines = [f"Not restored: {error}"]
            for line in lines:
                unsaid.append(line) if cluster.rank else say(line)
        failed, unsaid = ([each for own in gather(part) for each in own] for part in (failed, unsaid))
    for line in unsaid:  # only the first rank speaks
        say(line)
    if failed:
        raise FireTrainError(
            f"{len(files) - len(failed):,} of {len(files):,} images are restored in {out}, but not {some(failed)}.\n"
            "The reasons are above. The same command tries those again."
        )
    say(f"Restored: {next(iter(targets.values())) if source.is_file() else out}")
    return list(targets.values())


def _restore_file(name: str, path: Path, target: Path, restorer: PlaneRestorer) -> list[str]:
    """Returns what the user should be told about it."""
    with open_image(path) as image, progress(name, PERCENT) as advance:
        if image.animated:
            raise FireTrainError(f"{path} is an animation. Save its frames as files, or as a TIFF stack.")
        done = 0.0

        def advance_by(share: float) -> None:
            nonlocal done
            before, done = round(done), done + PERCENT * share / image.count
            if round(done) > before:
                advance(round(done) - before)

        def restored(plane: Plane) -> Plane:
            check_writable(target, 8 * plane.pixels.itemsize, plane.alpha is not None, image.count)
            try:
                return restorer(plane, report)
            except FireTrainError as error:
                raise FireTrainError(f"{path}: {error}") from error

        report = Report([], [], advance_by)
        write_like(
            image, target, map(restored, planes_of(image)), restorer.instrument.cell.degradation.options.downscale
        )
    lines = [
        f"{name}{f', {count} of its planes' * (image.count > 1)}: {note}"
        for note, count in Counter(report.notes).items()
    ]
    if report.noises:
        levels = dict.fromkeys(f"{level(report.noises):.2g}" for level in (min, max))
        lines.append(f"{name}: the noise is about {' to '.join(levels)}")
    return lines

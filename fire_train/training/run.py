"""`fire-train train`: set up, take the steps that are left, and close the run."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy

from fire_train.config.manifest import BUNDLE, Manifest
from fire_train.config.training import Phase, TrainConfig
from fire_train.data import TrainingData, check_sources, open_data
from fire_train.data.loading import Cropping
from fire_train.degradations import build_degradation
from fire_train.errors import FireTrainError
from fire_train.images.files import NamedImage, central_crop
from fire_train.images.hashes import added
from fire_train.networks.acceleration import accelerate
from fire_train.networks.memory import fit_micro_batch
from fire_train.prior import Prior
from fire_train.rng import Rng
from fire_train.runtime.cluster import Cluster, join_cluster
from fire_train.runtime.out_folder import claim, set_aside, write_config
from fire_train.runtime.terminal import progress, say
from fire_train.training import folder
from fire_train.training.closing import close_run, kept_prior
from fire_train.training.duration import refuse_days_on_a_cpu
from fire_train.training.history import History
from fire_train.training.module import PriorTraining
from fire_train.training.start import choose_trained_layers, starting_prior
from fire_train.training.supervisor import Supervisor
from fire_train.training.tracking import Tracker
from fire_train.weights.bundle import load_bundle, read_tensors


def train(config: TrainConfig) -> Path:
    """Run, or go on with the run that is in `config.out`. Returns the bundle's path."""
    cluster, out = join_cluster(config), config.out
    first = cluster.rank == 0
    if cluster.size > config.batch_size:
        raise FireTrainError(
            f"batch_size={config.batch_size} is shared among all processes, so it cannot feed {cluster.size}."
        )
    check_sources(config.data)
    with ExitStack() as stack:
        stored = stack.enter_context(claim(out, "train", folder.OUTPUTS)) if first else None
        if stored:
            folder.check_same_settings(config, stored)
        saved = folder.saved_progress(config)
        prior, data = _prepare(config, saved, cluster)
        done = saved.provenance.steps if saved else 0
        if done == config.steps and (out / folder.REPORT).exists():
            say(f"This run finished its {done:,} steps: see {out / folder.REPORT}. Raise steps= to go on.")
            return out / BUNDLE
        if first:
            if done < config.steps:
                set_aside(out, folder.FINISHED, f"step-{done}")
            write_config(out, "train", config.plain())
        tracker = Tracker(config, enabled=first and config.logger == "wandb")
        stack.push(lambda failure, *_: tracker.close(failed=failure is not None))
        held_out = [
            NamedImage(image.name, central_crop(image.pixels, config.validation.size)) for image in data.validation
        ]
        if done < config.steps:
            _fit(prior, config, data, held_out, saved, cluster, tracker)
        if first:
            close_run(kept_prior(prior, config), config, held_out, data.validation_sketches, cluster.device)
            tracker.log_bundle(out / BUNDLE)
    return out / BUNDLE


def _prepare(config: TrainConfig, saved: Manifest | None, cluster: Cluster) -> tuple[Prior, TrainingData]:
    degradation = build_degradation(config.degradation)
    if saved:
        prior = load_bundle(config.out / (folder.CHECKPOINT if saved.training else BUNDLE))
    else:
        prior = starting_prior(config, degradation)
    left = config.steps - (saved.provenance.steps if saved else 0)
    refuse_days_on_a_cpu(prior, config, cluster, left, calls=config.unroll.calls if config.unrolls else 1)
    data = open_data(
        config.data,
        patch_size=config.patch_size,
        validation_images=config.validation.images if config.validates else 0,
        white_level=config.white_level,
        cache_limit_gb=config.cache_limit_gb,
    )
    if saved:
        folder.check_same_content(config, saved, data, degradation.options)
    known = {
        "data_fingerprint": data.fingerprint,
        "data_images": data.count,
        "trained_on": added(prior.provenance.trained_on, data.sketches),
        "tuned_on": added(prior.provenance.tuned_on, data.validation_sketches if config.keep == "best" else []),
    }
    prior.provenance = prior.provenance.model_copy(update=known)
    return prior, data


def _fit(
    prior: Prior,
    config: TrainConfig,
    data: TrainingData,
    held_out: Sequence[NamedImage],
    saved: Manifest | None,
    cluster: Cluster,
    tracker: Tracker,
) -> None:
    device, first, on_gpu = cluster.device, cluster.rank == 0, cluster.device.type == "cuda"
    steps, state = range(saved.provenance.steps if saved else 0, config.steps), saved and saved.training
    share = range(*(config.batch_size * rank // cluster.size for rank in (cluster.rank, cluster.rank + 1)))
    choose_trained_layers(prior, config)
    prior.place(device, config.precision)
    optimizer_state = read_tensors(config.out / folder.CHECKPOINT, optimizer=True) if state else None
    module = PriorTraining(prior, config, data.to_float, share, steps.start, optimizer_state).to(device)
    del optimizer_state
    micro_batch = config.micro_batch or _fitting_micro_batch(module, cluster)
    if state and not config.micro_batch and not on_gpu:  # the same sums in the same order, for the same bits
        micro_batch = min(micro_batch, state.micro_batch)
    module.micro_batch = min(micro_batch, config.batch_size)
    _announce(module, cluster)
    if not config.unrolls:  # the fast paths hold one call's activations, and a solve makes several calls
        accelerate(prior.restorer.network, device, calls=len(steps) * module.passes, training=True)
    workers = config.workers if config.workers is not None else 2 * (on_gpu or not data.exact)
    cutting = config.augment.model_dump(exclude={"tones"})
    croppings = {phase.steps: Cropping(phase.patch_size, **cutting) for phase in config.phases()}
    loader = data.loader(config.seed, steps, config.batch_size, share, workers, on_gpu, croppings)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric|torch.utils.data")
        warnings.filterwarnings("ignore", "Grad strides do not match")  # they differ only along axes of length 1
        history = stack.enter_context(closing(History(config.out / folder.HISTORY, steps.start))) if first else None
        advance = stack.enter_context(progress("Training", config.steps, steps.start))
        supervisor = Supervisor(module, held_out, history, tracker, advance, state.skipped if state else 0)
        trainer = Trainer(
            **cluster.lightning_options(
                DDPStrategy,
                broadcast_buffers=False,
                find_unused_parameters=config.unrolls or config.network.name not in ("restormer", "lama", "unet"),
            ),
            callbacks=[supervisor],
            max_epochs=1,
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        # Lightning would wait for the device at each step to ask about SIGTERM, which the supervisor handles.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        trainer.fit(module, loader)
    prior.stored = module.prior.stored
    if first:
        supervisor.raise_unless_finished()


def _fitting_micro_batch(module: PriorTraining, cluster: Cluster) -> int:
    """For the hungriest part of the run."""
    networks, device = [module.trainee.restorer.network], cluster.device

    def forward(phase: Phase, count: int, side: int) -> None:
        module.error(torch.full((count, 3, side, side), 0.5, device=device), Rng.of(0, [0] * count, device), phase)

    return min(
        fit_micro_batch(networks, partial(forward, phase), phase.patch_size, device, cluster.per_node)
        for phase in module.config.phases()
    )


def _announce(module: PriorTraining, cluster: Cluster) -> None:
    config, restorer = module.config, module.prior.restorer
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in restorer.parameters()]
    trained, total = sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)
    name = config.network.title
    say(
        f"Training {trained:,} of the {total:,} parameters of {name} in {restorer.precision} on "
        f"{cluster.size} x {cluster.device.type}"
    )
    recomputing = ", recomputing activations" if getattr(restorer.network, "recompute", False) else ""
    say(
        f"Each step takes {config.batch_size} patches of {config.patch_size} pixels, "
        f"{-(-len(module.share) // module.passes)} at a time{recomputing}"
    )
    if module.step:
        say(f"Going on from step {module.step:,}")

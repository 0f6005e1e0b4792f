"""A run's model card, in the form that the Hugging Face Hub shows."""

from pathlib import Path

import jinja2

from fire_train import __version__, reports
from fire_train.config.training import TrainConfig
from fire_train.evaluation.study import IDENTITY
from fire_train.prior import Prior
from fire_train.reports.tables import Table, as_markdown, markdown_text
from fire_train.runtime.files import write_text

OBJECTIVES = {False: "to undo its degradation in one pass", True: "through the iterations of FiRe-HQS"}


def write_card(path: Path, prior: Prior, config: TrainConfig, scores: Table | None) -> None:
    """It is made to be shared, so it names no file, folder or image."""
    known, size = prior.provenance, sum(parameter.numel() for parameter in prior.parameters())
    facts = {
        "Network": f"{config.network.title}, with {size:,} parameters",
        "Degradation": prior.degradation.options.describe(),
        "Trained": f"{OBJECTIVES[config.unrolls]}, for {config.steps:,} steps of {config.batch_size} patches",
        "Images": f"{known.data_images:,}" if known.data_images else "streamed, and not counted",
        "Starting weights": known.starting_weights + f" ({known.licence})" * bool(known.licence),
        "Made with": f"fire-train {__version__}" + f", recipe {known.recipe}" * bool(known.recipe),
    }
    if config.white_level:
        facts["White"] = f"the value {config.white_level:g} in its training images"
    caption = "PSNR in dB and SSIM inside FiRe-HQS, on held-out images."
    table = scores and Table(scores.columns, scores.rows, caption, [IDENTITY])
    template = jinja2.Template(Path(reports.__file__).with_name("card.md").read_text("utf-8"), trim_blocks=True)
    text = template.render(
        title=markdown_text(f"A {config.network.title} prior"),
        facts={name: markdown_text(value) for name, value in facts.items()},
        scores=as_markdown(table).strip() if table else "None were measured, as the run held no images out.",
        problems=markdown_text(", ".join(dict.fromkeys(entry.problem for entry in prior.stored)) or "no problem yet"),
    )
    write_text(path, text + "\n")

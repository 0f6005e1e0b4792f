"""What is timed, and the files that every contender starts from."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fire_train.images.files import central_crop, read_image, write_image
from fire_train.images.finding import find_images
from fire_train.runtime.files import shipped

WARM_UP = 2
STOCK_BYTES_PER_PIXEL = 200_000  # what deepinv's Restormer keeps for its backward pass in fp32


@dataclass(frozen=True)
class Work:
    name: str
    device: str
    batch: int
    size: int
    steps: int
    """Timed steps, or FiRe iterations."""
    recipe: str = ""

    @property
    def title(self) -> str:
        what = {
            "restormer": "Restormer training step",
            "lama": "LaMa training step",
            "fire": "FiRe iteration with Restormer",
        }
        return f"{what[self.name]}, {self.batch} x {self.size} x {self.size}"


def works_for(device: torch.device) -> dict[str, Work]:
    """The paper's sizes on a GPU, and smaller batches on a CPU."""
    on_gpu = {"restormer": (8, 256, 8), "lama": (64, 128, 60), "fire": (3, 256, 20)}
    on_cpu = {"restormer": (2, 128, 5), "lama": (16, 128, 5), "fire": (3, 256, 2)}
    recipes = {"restormer": "restormer_gauss", "lama": "lama_random", "fire": ""}
    sizes = on_gpu if device.type == "cuda" else on_cpu
    return {name: Work(name, device.type, *sizes[name], recipe) for name, recipe in recipes.items()}


def prepare_inputs(work: Work, folder: Path, images: Path | None) -> None:
    """Random full-size weights in a published form, and FiRe's images. Neither's content changes the time."""
    from benchmarks.stock import stock_network

    network = stock_network(work.name)
    with torch.no_grad():
        if work.name != "lama":
            network.output.weight.mul_(0.01)
    torch.save({"params": (network.model if work.name == "lama" else network).state_dict()}, folder / "weights.pth")
    files = find_images([str(images or shipped("data") / "photos")])
    for number in range(work.batch if work.name == "fire" else 0):
        write_image(folder / f"images/{number}.png", central_crop(read_image(files[number % len(files)][1]), work.size))

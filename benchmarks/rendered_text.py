"""Whether fine-tuning pays on images unlike photographs: DnCNN, as published and fine-tuned on rendered text.

python -m benchmarks.rendered_text DNCNN_WEIGHTS KERNEL OUT

Training, tuning and test pages are drawn apart. Both priors get the same tuning. Finished stages in OUT are reused.
"""

import random
import string
import sys
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from benchmarks.commands import fire_train, imported_denoiser

FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSerif-Italic", "DejaVuSansMono", "STIXGeneral")
SIDE = 160
PAGES = {"train": 200, "tune": 8, "test": 8}
PROBLEMS = "problem=[gaussian_blur,motion_blur]"


def page(name: str) -> Image.Image:
    draw = random.Random(name)
    paper, ink = (tuple(draw.randint(*bounds) for _ in "RGB") for bounds in ((200, 250), (5, 80)))
    image, size = Image.new("RGB", (SIDE, SIDE), paper), draw.randint(12, 24)
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/{draw.choice(FONTS)}.ttf", size)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(200)]
    lines = (" ".join(words[start : start + 10]).capitalize() for start in range(0, len(words), 10))
    ImageDraw.Draw(image).multiline_text((draw.randint(-8, 4), draw.randint(-8, 4)), "\n".join(lines), ink, font)
    return image


def main(weights: str, kernel: str, folder: str) -> None:
    out = Path(folder).resolve()
    for part, count in PAGES.items():
        (out / part).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            page(f"{part} {number}").save(out / part / f"{number}.png")
    stock = imported_denoiser(weights, out / "stock.safetensors")
    training = [
        "degradation=gaussian_blur",
        "degradation.sigma=[0.01,2.5]",
        "steps=800",
        "patch_size=40",
        "batch_size=4",
    ]
    training += [f"init={stock}", f"data={out / 'train'}", "validate=false", f"out={out / 'text'}"]
    fire_train("recipe=restormer_gauss", "preset=fast", *training)
    for prior in (stock, out / "text"):
        fire_train("tune", f"prior={prior}", f"images={out / 'tune'}", PROBLEMS, "crops=8", "crop_size=56", "trials=24")
    methods = ["methods.stock.prior=" + str(out / "stock-tuned.safetensors")]
    methods += ["methods.fine-tuned.prior=" + str(out / "text/prior-tuned.safetensors")]
    fire_train("eval", *methods, f"images={out / 'test'}", PROBLEMS, f"problem.kernel={kernel}", f"out={out / 'eval'}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""`preset=fast` for a quarter of the steps, against the paper's optimiser.

python -m benchmarks.fewer_steps IMAGES DNCNN_WEIGHTS OUT

Times are of whole commands, with start-up, validation and an untuned closing FiRe run. OUT must be new.
"""

import sys
from pathlib import Path

from benchmarks.commands import column, fire_train, imported_denoiser

SEEDS, STEPS = (0, 1), 1200
CHECKS = ["validation.size=96", "validation.fire_images=1", "validation.problem=gaussian_blur", "validation.every=1e6"]
CHECKS += ["validation.tuning=0"]


def main(images: str, weights: str, folder: str) -> None:
    out = Path(folder)
    out.mkdir(parents=True)
    small = ["init=scratch", "network.width=16", "network.blocks=[1,1,1,2]", "network.refinement=1", "patch_size=48"]
    dncnn = [f"init={imported_denoiser(weights, out / 'dncnn.safetensors')}", "patch_size=40", "batch_size=4"]
    dncnn += ["solvers.gaussian_blur.iterations=20"]
    lines = ["| network | seed | paper's: steps, PSNR, time | fast: steps, PSNR, time | time ratio |", "|---" * 5 + "|"]
    for name, keys in (("Restormer", small), ("DnCNN", dncnn)):
        for seed in SEEDS:
            cells, times = [], []
            for preset, count in (([], STEPS), (["preset=fast"], STEPS // 4)):
                run = out / f"{name}-{seed}-{count}"
                words = [*preset, *keys, *CHECKS, f"data={images}", f"steps={count}", f"seed={seed}", f"out={run}"]
                times.append(fire_train("recipe=restormer_gauss", *words).seconds)
                cells.append(f"{count:,}, {column(run / 'metrics.csv', 'val_psnr')[-1]:.2f}, {times[-1]:.0f} s")
            lines.append(f"| {name} | {seed} | {' | '.join(cells)} | {times[1] / times[0]:.2f} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])

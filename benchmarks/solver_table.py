"""Every solver on the same measurements, with one prior and an equal search for each solver's settings.

python -m benchmarks.solver_table BUNDLE TUNING_IMAGES TEST_IMAGES KERNEL OUT

BUNDLE's network must be told the noise level, as that of `unet_cpu` is. The test kernel plays no part in tuning.
Finished stages in OUT are reused.
"""

import sys
from pathlib import Path

from benchmarks.commands import fire_train

PROBLEMS = "problem=[gaussian_blur,motion_blur,sr4]"
SEARCH = ["trials=16", "crops=8", "crop_size=80"]
ITERATIONS = {"fire": 20, "pnp": 20, "drp": 20, "diffpir": 20, "sharp": 60}


def main(bundle: str, tuning: str, test: str, kernel: str, folder: str) -> None:
    tuned = Path(folder) / "unet.safetensors"
    for solver in (*ITERATIONS, "dpir"):
        keys = [f"solver={solver}", *([f"solver.iterations={ITERATIONS[solver]}"] if solver in ITERATIONS else [])]
        fire_train("tune", f"prior={bundle}", f"images={tuning}", PROBLEMS, *keys, *SEARCH, f"out={tuned}")
    solvers = ["solver=[fire,none,direct,pnp,sharp,drp,dpir,diffpir]", f"problem.kernel={kernel}"]
    fire_train("eval", f"prior={tuned}", f"images={test}", PROBLEMS, *solvers, f"out={Path(folder) / 'eval'}")


if __name__ == "__main__":
    main(*sys.argv[1:])

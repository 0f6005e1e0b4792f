"""The crops that settings are learned and scored on."""

import random
from collections.abc import Sequence

from fire_train.evaluation.cases import Case, as_one_kind
from fire_train.images.files import NamedImage
from fire_train.images.tensors import detail

CANDIDATES = 4


def crops_of(cases: Sequence[Case], count: int, side: int, seed: int) -> list[Case]:
    """From as many images as possible, each the most detailed of a few: an image's error lies in its detail."""
    images = sorted({case.digest: case for case in cases}.items())
    draw, crops = random.Random(seed), {}
    draw.shuffle(images)
    for number, (_, case) in enumerate(images[:count]):
        pixels = case.load()
        for copy in range(number, count, len(images)):
            corners = ([draw.randint(0, max(length - side, 0)) for length in case.size] for _ in range(CANDIDATES))
            crop = max((pixels[top : top + side, left : left + side] for top, left in corners), key=detail)
            crops[copy] = Case.of(NamedImage(f"{copy} {case.name}", crop.copy()))
    return as_one_kind(list({crops[copy].digest: crops[copy] for copy in sorted(crops)}.values()))

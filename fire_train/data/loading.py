"""From crops to the trainer: the DataLoader, its workers, and what the cached and streamed data have in common."""

import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fire_train.errors import FireTrainError
from fire_train.images.files import NamedImage
from fire_train.images.levels import to_unit
from fire_train.images.tensors import detail
from fire_train.runtime.process import STOP_SIGNALS

ORDERS = list(permutations(range(3)))

Batches = Callable[[range], np.ndarray]  # sample indices -> N x H x W x 3


class TrainingData(ABC):
    count: int | None  # training images, if known
    fingerprint: str  # of the content, not of paths or times
    validation: list[NamedImage]
    sketches: list[bytes]  # of the training images that are known before training
    validation_sketches: list[bytes]
    side: int  # the largest patch that all its images can give
    exact: bool  # whether a sample depends on the seed and its index alone

    @abstractmethod
    def batches(self, seed: int, cropping: "Cropping") -> Batches:
        """A picklable maker of batches, of which each worker gets its own copy."""

    def loader(
        self,
        seed: int,
        steps: range,
        batch_size: int,
        share: range,
        workers: int,
        pin_memory: bool,
        croppings: Mapping[range, "Cropping"] | None = None,
    ) -> DataLoader:
        """For each step, the crops of samples `step * batch_size + i for i in share`, to be given to `to_float`.

        `croppings` says how they are cut in each range of steps. Without it they are plain, and of the patch size.
        """
        makers = {part: self.batches(seed, each) for part, each in (croppings or {steps: Cropping(self.side)}).items()}
        return _Loader(
            _Steps(makers, steps, batch_size, share),
            batch_size=None,
            num_workers=workers,
            multiprocessing_context=_start_method() if workers else None,
            pin_memory=pin_memory,
            generator=torch.Generator(),  # or each iterator would draw from the global one
        )

    @staticmethod
    def to_float(batch: Tensor) -> Tensor:
        """A loader's batch as fp32 N x 3 x H x W in [0, 1], on the device where it is."""
        images = batch.permute(0, 3, 1, 2).contiguous()
        return images.float().div_(255) if batch.dtype == torch.uint8 else images


@dataclass(frozen=True)
class Cropping:
    """How a patch is cut from an image. The keys after `side` are those of `augment`."""

    side: int
    candidates: int = 1
    shrink: float = 1
    colours: float = 0

    @property
    def draws(self) -> int:
        """How many numbers in [0, 1) it takes."""
        return 4 + 2 * self.candidates

    def __call__(self, pixels: np.ndarray, draw: Sequence[float]) -> np.ndarray:
        turn, shrink, colours, order = draw[2:6]
        side = min(round(self.side * self.shrink**shrink), *pixels.shape[:2])
        corners = [draw[:2], *zip(draw[6::2], draw[7::2], strict=True)]
        tops, lefts = ([int(corner[n] * (pixels.shape[n] - side + 1)) for corner in corners] for n in (0, 1))
        squares = [pixels[top : top + side, left : left + side] for top, left in zip(tops, lefts, strict=True)]
        square = max(squares, key=detail) if squares[1:] else squares[0]
        if side > self.side:
            square = cv2.resize(square, (self.side, self.side), interpolation=cv2.INTER_AREA)
        square = _turned(square, turn, gray=pixels.shape[2] == 1)
        return square[..., ORDERS[int(order * len(ORDERS))]] if colours < self.colours else square


def _turned(square: np.ndarray, draw: float, gray: bool) -> np.ndarray:
    """In RGB, under one of the eight symmetries. OpenCV turns it far faster than NumPy."""
    transposed, flip = divmod(int(draw * 8), 4)
    if transposed:
        square = cv2.transpose(square)
    if flip:
        square = cv2.flip(square, flip - 2)
    return cv2.merge([square] * 3) if gray else square


def stack(crops: Sequence[np.ndarray], white_level: float | None) -> np.ndarray:
    """uint8 if all crops are, else float32 in [0, 1]."""
    compact = all(square.itemsize == 1 for square in crops)
    return np.stack(crops if compact else [to_unit(square, white_level) for square in crops])


def _start_method() -> str | None:
    """On Linux, Python's own default would import torch again in each worker, and run the user's script there."""
    return multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else None)


class _Steps(Dataset):
    def __init__(self, batches: Mapping[range, Batches], steps: range, batch_size: int, share: range) -> None:
        self.batches, self.steps, self.batch_size, self.share = batches, steps, batch_size, share

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, position: int) -> Tensor | FireTrainError:
        first = self.steps[position] * self.batch_size
        try:
            samples = range(first + self.share.start, first + self.share.stop, self.share.step)
            return torch.from_numpy(
                next(maker for part, maker in self.batches.items() if self.steps[position] in part)(samples)
            )
        except FireTrainError as error:  # raised in a worker, it would arrive with a traceback in its text
            return error


class _Loader(DataLoader):
    """Its workers ignore SIGTERM, which is how torch and multiprocessing end them, so they watch a flag instead."""

    def __iter__(self) -> Iterator[Tensor]:  # type: ignore[override]
        dismissed = multiprocessing.RawValue("b", 0)
        self.worker_init_fn = partial(_start_worker, dismissed)
        dismiss = multiprocessing.util.Finalize(None, setattr, (dismissed, "value", 1), exitpriority=0)
        batches = super().__iter__()
        try:
            for batch in batches:
                if isinstance(batch, FireTrainError):
                    raise batch
                yield batch
        finally:
            dismiss()
            del batches  # now, and not when a traceback lets go of this frame


def _start_worker(dismissed: Any, _: int) -> None:
    for number in STOP_SIGNALS:  # the trainer hears them too, and saves before it stops
        signal.signal(number, signal.SIG_IGN)
    parent_id, parent = os.getppid(), multiprocessing.parent_process()

    def watch() -> None:
        while not dismissed.value and os.getppid() == parent_id and parent and parent.is_alive():
            time.sleep(0.2)
        time.sleep(0.5)  # for the orderly shutdown, if there is one
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()

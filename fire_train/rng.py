"""Random numbers that depend on a seed, a sample and a purpose, and on nothing else.

There is no state to save, share or advance, so batching, devices, workers and resuming cannot change a draw.
The generator is SplitMix64 (Steele, Lea and Flood 2014), which can jump straight to any position of its sequence.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def derive(*parts: int | str) -> int:
    """A signed 64-bit number that is unrelated for any two different lists of parts."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), signed=True)


def rows_of(batch: Tensor, samples: slice | list[int]) -> Tensor:
    """`batch[samples]`, without copying a list to the device, for which the host would wait."""
    return batch[samples] if isinstance(samples, slice) else torch.stack([batch[sample] for sample in samples])


@dataclass(frozen=True)
class Rng:
    """One random stream per sample of a batch, on the device of `keys`.

    Drawing twice gives the same numbers: take `rng.split("purpose")` for each independent draw.
    """

    keys: Tensor
    host_keys: Tensor
    salt: int = 0

    @classmethod
    def of(cls, seed: int, samples: Iterable[int | str], device: torch.device | str = "cpu") -> "Rng":
        """Streams for the samples with these indices or names."""
        keys = torch.tensor([derive(seed, sample) for sample in samples], dtype=torch.int64)
        staged = keys.pin_memory() if torch.device(device).type == "cuda" else keys
        return cls(staged.to(device, non_blocking=True), keys, derive(seed))

    @classmethod
    def for_batch(cls, rng: "Rng | torch.Generator | None", x: Tensor) -> "Rng":
        """`rng` itself, or new streams for the images `x`, seeded by a generator or by torch's global one."""
        if isinstance(rng, Rng):
            return rng
        seed = torch.randint(2**62, (), generator=rng, device=rng.device if rng else "cpu")
        return cls.of(int(seed), range(len(x)), x.device)

    @classmethod
    def joined(cls, parts: Sequence["Rng"]) -> "Rng":
        """The streams of several batches that were split alike."""
        return cls(
            torch.cat([part.keys for part in parts]), torch.cat([part.host_keys for part in parts]), parts[0].salt
        )

    def split(self, *purpose: int | str) -> "Rng":
        return Rng(self.keys, self.host_keys, derive(self.salt, *purpose))

    def __getitem__(self, samples: slice | list[int]) -> "Rng":
        return Rng(rows_of(self.keys, samples), self.host_keys[samples], self.salt)

    def repeated(self, count: int) -> "Rng":
        """`count` streams for each sample, side by side, as for the planes of each image."""
        keys, host_keys = (k[:, None] ^ torch.arange(count, device=k.device) for k in (self.keys, self.host_keys))
        return Rng(keys.flatten(), host_keys.flatten(), self.salt)

    def on_host(self) -> "Rng":
        """The same streams on the CPU, for a value that the host must see without waiting for the device."""
        return Rng(self.host_keys, self.host_keys, self.salt)

    def uniform(self, *shape: int) -> Tensor:
        """Numbers in (0, 1), of shape (samples, *shape)."""
        positions = torch.arange(1, math.prod(shape) + 1, device=self.keys.device).mul_(_INCREMENT).add_(self.salt)
        z = self.keys[:, None] + positions
        for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
            z ^= (z >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # the mask makes torch's signed shift unsigned
            z *= multiplier
        z >>= 41  # the top 23 bits, which SplitMix64's last step leaves as they are
        return z.float().mul_(2.0**-23).add_(0.5 + 2.0**-24).view(len(z), *shape)

    def between(self, bounds: tuple[float, float], *shape: int) -> Tensor:
        low, high = bounds
        if low == high:
            return torch.full((len(self.keys), *shape), float(low), device=self.keys.device)
        return self.uniform(*shape).mul_(high - low).add_(low)

    def below(self, count: int, *shape: int) -> Tensor:
        """Whole numbers from 0 to `count - 1`."""
        return self.uniform(*shape).mul_(count).long().clamp_(max=count - 1)

    def normal(self, *shape: int) -> Tensor:
        return self.uniform(*shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

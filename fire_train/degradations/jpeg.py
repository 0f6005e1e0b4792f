"""JPEG compression on the device, by kornia's codec: 4:2:0, and slightly milder than libjpeg's."""

from torch import Tensor

from fire_train.config.operators import JpegOptions
from fire_train.degradations.base import Degradation
from fire_train.physics import Nonlinear
from fire_train.registry import DEGRADATIONS
from fire_train.rng import Rng


@DEGRADATIONS.register(JpegOptions)
class Jpeg(Degradation):
    def operator(self, x: Tensor, rng: Rng) -> Nonlinear:
        from kornia.enhance import jpeg_codec_differentiable

        quality = rng.split("quality").on_host().between(self.options.quality)  # kornia checks it on the host
        if isinstance(self.strength, Tensor) or self.strength != 1:
            quality = (100 - self.stronger((100 - quality).to(x.device))).clamp_min(1)
        return Nonlinear(lambda image: jpeg_codec_differentiable(image.clamp(0, 1), quality))

"""From one stored plane to its restoration, in the plane's own type and range."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from fire_train.config.restoring import RestoreConfig
from fire_train.errors import FireTrainError
from fire_train.images.levels import DARK, white_of
from fire_train.images.planes import MAX_PIXELS, Plane, as_type
from fire_train.methods import Method
from fire_train.networks.acceleration import accelerate
from fire_train.restoring.assessment import assess
from fire_train.restoring.compression import compression_error
from fire_train.restoring.frames import scene_of
from fire_train.restoring.measurements import Instrument, Measurement
from fire_train.restoring.noise import Photons, estimate_photons
from fire_train.restoring.photons import Light, RootOfLight
from fire_train.restoring.scale import Scale
from fire_train.restoring.solving import Solver, takes_any_data_term

MOST_NOISE = 0.1  # that a prior is asked to remove; noisier data are scaled down
LEAST_CLIPPED = 1e-4  # of the values
FEWEST_PHOTONS = (0.5 / MOST_NOISE) ** 2  # at the prior's white, for that noise in the root of the light
BRIGHTEST = 8  # times white: a float image beyond this has another white


@dataclass
class Report:
    """What is told of one file."""

    notes: list[str]
    noises: list[float]
    advance: Callable[[float], None]
    """Takes the share of a plane that has been done."""


class PlaneRestorer:
    def __init__(self, config: RestoreConfig, instrument: Instrument, method: Method) -> None:
        self.config, self.instrument, self.method = config, instrument, method
        self.solver = Solver(instrument.rng, config.tile, config.problem.boundary == "circular")
        self.calls = 0

    def __call__(self, plane: Plane, report: Report) -> Plane:
        measurement = self.instrument.measurement(plane.pixels, report.notes)
        factor, (height, width) = measurement.factor, plane.pixels.shape[:2]
        if height * width * factor**2 > MAX_PIXELS:
            raise FireTrainError(f"It would grow past {MAX_PIXELS // 10**6} megapixels. Cut it into parts.")
        alpha = plane.alpha
        if alpha is not None and measurement.seen is not None and self.config.problem.mask:
            alpha = np.where(measurement.seen[..., 0], alpha, alpha.max())  # or the filled holes would stay hidden
        if alpha is not None and factor > 1:
            alpha = cv2.resize(alpha, None, fx=factor, fy=factor)

        if measurement.is_blurred:
            pixels = self._within_frame(measurement, plane.alpha, report)
        else:
            pixels = self._restored(measurement, report)
        return Plane(np.broadcast_to(pixels, (*pixels.shape[:2], max(pixels.shape[2], plane.pixels.shape[2]))), alpha)

    def _within_frame(self, measurement: Measurement, alpha: np.ndarray | None, report: Report) -> np.ndarray:
        """Bars, frames and what was erased were never blurred, and stay as they are."""
        stored = measurement.pixels
        scene = np.s_[:, :]
        if not self.solver.wraps:
            scene = scene_of(Scale.of(stored, self._white(stored)).to_prior(stored))
        if (inside := stored[scene]).shape != stored.shape:
            report.notes.append(f"the scene is {inside.shape[1]}x{inside.shape[0]}, and its frame is left as it is.")
        seen = None
        if alpha is not None and 0 < (erased := alpha[scene] == 0).mean() < 1 and not np.ptp(inside[erased], 0).any():
            seen = ~erased[..., None]
        restored, pixels = (
            self._restored(replace(measurement, pixels=inside, seen=seen, clipped=_clipped(inside)), report),
            stored.copy(),
        )
        np.copyto(pixels[scene], restored, where=True if seen is None else seen)
        return pixels

    def _restored(self, stored: Measurement, report: Report) -> np.ndarray:
        known, white, options = stored.known(), self._white(stored.pixels), self.config.problem
        lowest = np.nanmin(known)
        if lowest == np.nanmax(known):
            report.advance(1)
            height, width, channels = known.shape
            return np.full((stored.factor * height, stored.factor * width, channels), lowest, stored.pixels.dtype)
        photons = self._photons(known, white, report)
        black = photons.black if photons else 0 if stored.physics else None
        scale = Scale.of(known, white, black)
        self._check_white(scale, white, stored.pixels)
        if stored.kernel is not None and stored.factor == 1 and stored.clipped is None:
            scale = scale.with_headroom(known, stored.kernel)
        del known

        compression = compression_error(stored.pixels) if stored.pixels.itemsize == 1 else 0
        found = assess(replace(stored, pixels=scale.to_prior(stored.pixels)), compression / scale.span, options.trust)
        if found.doubt:
            done = "it is left as it is" if found.kernel is None else "it is restored accordingly"
            report.notes.append(f"the picture contradicts the blur given: {found.doubt}. So {done}; see problem.trust.")
            if found.kernel is None:
                report.advance(1)
                return stored.pixels
        is_rough = bool(found.doubt) and found.kernel is stored.kernel
        stored = replace(stored, kernel=found.kernel, whitening=found.whitening if options.noise is None else None)

        if photons:
            scale = scale._replace(span=max(scale.span, FEWEST_PHOTONS * photons.gain))
            light = self._light(stored, scale.span / photons.gain, photons.read / scale.span)
            noise = min(light.noise * found.beyond_white, MOST_NOISE)
        else:
            level, light = self._noise(found.noise, scale.span / white, report) * white, None
            if is_rough and found.noise:  # a level that the user gives leaves out the kernel's error
                level = max(level, found.noise * scale.span)
            scale = scale._replace(span=max(scale.span, level / MOST_NOISE))
            noise = level / scale.span
        image = scale.to_stored(
            self._solved(replace(stored, pixels=scale.to_prior(stored.pixels)), noise, light, report)
        )
        return as_type(image.clip(0, out=image) if lowest >= 0 else image, stored.pixels.dtype)

    def _noise(self, found: float | None, unit: float, report: Report) -> float:
        """As a share of white, of which `unit` is the 1 of `found`."""
        if self.config.problem.noise is not None:
            return self.config.problem.noise
        if found is None:
            raise FireTrainError("It has too few pixels to estimate the noise from. Give problem.noise=0.01 or so.")
        report.noises.append(found * unit)
        return found * unit

    def _light(self, measurement: Measurement, photons: float, read: float) -> Light:
        in_roots = takes_any_data_term(self.method.plan(measurement.cell)) and not measurement.physics
        return (RootOfLight if in_roots else Light)(photons, read)

    def _solved(self, measurement: Measurement, noise: float, light: Light | None, report: Report) -> np.ndarray:
        plan = self.method.plan(measurement.cell.with_keys(noise=noise), gray=measurement.pixels.shape[2] == 1)
        steps = len(self.solver.tiles(measurement)) * plan.iterations
        self.calls += steps
        for prior in plan.priors:
            accelerate(prior.restorer.network, self.instrument.rng.keys.device, calls=self.calls, training=False)
        return self.solver(measurement, plan, light, lambda: report.advance(1 / steps))

    def _white(self, pixels: np.ndarray) -> float:
        return white_of(pixels.itemsize, self.config.white_level)

    def _check_white(self, scale: Scale, white: float, pixels: np.ndarray) -> None:
        """White matters only to the keys that are shares of it."""
        options, top = self.config.problem, scale.black + scale.span
        in_doubt = pixels.itemsize > 1 and not self.config.white_level and not DARK < top / white < BRIGHTEST
        if in_doubt and (options.noise or options.photons):
            raise FireTrainError(
                f"problem.{'noise' if options.noise else 'photons'} goes by white, which is {white:g}, but the image "
                f"reaches about {top:.3g}. Give the value that means white, such as white_level=4095 for 12-bit data."
            )

    def _photons(self, known: np.ndarray, white: float, report: Report) -> Photons | None:
        """In stored values."""
        options = self.config.problem
        if options.photons:
            return Photons(white / options.photons, (white * (options.noise or 0)) ** 2)
        if options.noise is None and (photons := estimate_photons(known)):
            report.notes.append("the noise grows with the light, and is treated as photon noise.")
            return photons
        return None


def _clipped(pixels: np.ndarray) -> np.ndarray | None:
    """Many pixels share the highest value only where brighter ones were cut down to it."""
    highest = pixels == pixels.max()
    nearly = np.count_nonzero(pixels > pixels.max() - 0.02 * np.ptp(pixels)) - np.count_nonzero(highest)
    return highest if highest.sum() > max(LEAST_CLIPPED * pixels.size, 8, nearly / 2) else None

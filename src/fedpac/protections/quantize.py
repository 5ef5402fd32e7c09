"""Round each value to a few bits. That saves bytes, and promises nothing."""

from dataclasses import dataclass, replace

from torch import Tensor

from fedpac import checks
from fedpac.protections.base import Mechanism, Place, Schedule, Size, Upload
from fedpac.randomness import Noise

_MOST_BITS = 24  # A float32 has no more.


@dataclass(frozen=True)
class Quantize(Mechanism):
    """Each layer is rounded to the nearest of 2^bits − 1 even levels, the outer ones at its largest value.

    One bit keeps the sign, times half of that value.
    """

    name = "quantize"
    place = Place.ROUNDING

    bits: int

    def __post_init__(self) -> None:
        checks.whole("quantize's bits", self.bits, 1, _MOST_BITS)

    def _round(self, layer: Tensor) -> tuple[Tensor, Tensor]:
        """The rounded values, and the most that any has moved."""
        largest = layer.abs().amax((2, 3), keepdim=True)
        if self.bits == 1:
            return (largest / 2).where(layer >= 0, -largest / 2), largest / 2
        step = largest / (2 ** (self.bits - 1) - 1)
        return (layer / step.where(step > 0, 1)).round_().mul_(step), step / 2

    def send(self, upload: Upload, schedule: Schedule, noise: Noise) -> Upload:
        values, slack = [], []
        for index, layer in enumerate(upload.values):
            rounded, moved = self._round(layer)
            if upload.slack:  # What sparsity dropped is not sent, and so not rounded.
                is_sent = upload.slack[index] == 0
                rounded, moved = rounded.where(is_sent, 0), moved.where(is_sent, upload.slack[index])
            values.append(rounded)
            slack.append(moved.expand_as(layer))
        return replace(upload, values=tuple(values), slack=tuple(slack))

    def resize(self, size: Size) -> Size:
        return replace(size, bits=self.bits, overhead=size.overhead + 4 * size.layers)

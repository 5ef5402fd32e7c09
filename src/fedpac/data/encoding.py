"""The map from a user's columns to the numbers that the model sees and distances are measured in."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt, model_validator

from fedpac.data.dataset import Dataset
from fedpac.errors import InputError
from fedpac.sections import Section

_PIXEL_DEVIATION = 0.5  # After encoding, as a root mean square over the pixels.
_FARTHEST = 1e6


class Column(Section):
    """A number is encoded as (value − mean) / scale."""

    name: str
    kind: Literal["numeric"] = "numeric"
    mean: float
    scale: PositiveFloat


class Image(Section):
    """A pixel is encoded as (value − its mean) / scale. One scale for all keeps distances in proportion.

    Uncentred pixels would spend most of each record's clip on what all images share.
    """

    shape: tuple[PositiveInt, PositiveInt]
    means: tuple[float, ...]
    scale: PositiveFloat

    @model_validator(mode="after")
    def _one_mean_per_pixel(self) -> Self:
        if len(self.means) != self.shape[0] * self.shape[1]:
            raise ValueError("there must be one mean per pixel")
        return self


class Encoding(Section):
    """Travels with a plan to the server, so it holds no minimum or maximum of a column."""

    classes: tuple[str, ...]
    columns: tuple[Column, ...]  # Empty for images.
    image: Image | None

    @classmethod
    def fit(cls, data: Dataset, auxiliary: NDArray[np.intp]) -> "Encoding":
        """Centre and scale on the auxiliary records."""
        values = data.features[auxiliary]
        means = values.mean(0)
        # Rounding leaves a constant column with a tiny deviation, which must not become its scale.
        deviations = np.where(np.ptp(values, axis=0) > 0, values.std(0), 0.0)
        if data.image_shape:
            scale = float(np.sqrt(np.mean(deviations**2))) / _PIXEL_DEVIATION
            image = Image(shape=data.image_shape, means=tuple(means.tolist()), scale=scale or 1.0)
            return cls(classes=data.classes, columns=(), image=image)
        columns = tuple(
            Column(name=column.name, mean=mean, scale=deviation or 1.0)
            for column, mean, deviation in zip(data.columns, means.tolist(), deviations.tolist(), strict=True)
        )
        return cls(classes=data.classes, columns=columns, image=None)

    def _affine(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        if self.image:
            return np.array(self.image.means), np.array(self.image.scale)
        return np.array([each.mean for each in self.columns]), np.array([each.scale for each in self.columns])

    def apply(self, data: Dataset) -> NDArray[np.float32]:
        """Encode every record, as [record, feature]."""
        for part, ours, theirs in (
            ("classes", self.classes, data.classes),
            ("image sizes", self.image.shape if self.image else None, data.image_shape),
            ("columns", tuple(column.name for column in self.columns), tuple(each.name for each in data.columns)),
        ):
            if ours != theirs:
                raise InputError(f"The plan was made for other data: its {part} are not those of {data.name}.")
        means, scales = self._affine()
        encoded = (data.features - means) / scales
        if len(far := np.argwhere(~(np.abs(encoded) <= _FARTHEST))):
            raise InputError(
                f"Record {far[0, 0] + 1} lies over {_FARTHEST:g} deviations from the others in feature "
                f"{far[0, 1] + 1}. Correct or drop it."
            )
        return encoded.astype(np.float32)

    def decode(self, features: NDArray[np.float32]) -> NDArray[np.float64]:
        means, scales = self._affine()
        return features * scales + means

    def box(self) -> NDArray[np.float32] | None:
        """The encoded black and white images, as [2, feature]. A table's range is not public."""
        if not self.image:
            return None
        means, scales = self._affine()
        return np.asarray((np.array([[0.0], [1.0]]) - means) / scales, dtype=np.float32)

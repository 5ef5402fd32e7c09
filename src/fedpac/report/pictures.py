"""Records as small pictures: an image as itself, and a table's row as one bar per column."""

import base64
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedpac.data.encoding import Encoding
from fedpac.examples import Examples, Pictures
from fedpac.sections import Attacker

SHOWN_COLUMNS = 40
TALLEST_BAR = 3.0  # Deviations.
_SHOWN_ROWS = 5


@dataclass(frozen=True)
class Row:
    title: str
    closer: float | None  # Than the blind guess, as a share of its error on the records shown.
    drawings: list[str]  # One data URI or one SVG path per record.


@dataclass(frozen=True)
class Gallery:
    attacker: Attacker
    labels: tuple[str, ...]
    rows: list[Row]


def _png(pixels: NDArray[np.float64]) -> str:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    grey = np.round(255 * pixels.clip(0, 1)).astype(np.uint8)
    header = struct.pack(">IIBBBBB", grey.shape[1], grey.shape[0], 8, 0, 0, 0, 0)
    lines = zlib.compress(np.pad(grey, ((0, 0), (1, 0))).tobytes())  # Each line starts with "no filter".
    content = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(content).decode()


def _bars(row: NDArray[np.float32]) -> str:
    """A path in a box 100 wide and 60 high, with the mean along its middle."""
    heights = 30 * row[:SHOWN_COLUMNS].clip(-TALLEST_BAR, TALLEST_BAR) / TALLEST_BAR
    step = 100 / len(heights)
    return "".join(
        f"M{step * (index + 0.1):.1f} 30v{-height:.1f}h{0.8 * step:.1f}V30z" for index, height in enumerate(heights)
    )


def gallery(examples: Examples, encoding: Encoding) -> Gallery:
    count = len(examples.labels)
    shown = (
        np.arange(count) if encoding.image else np.unique(np.linspace(0, count - 1, _SHOWN_ROWS).round().astype(int))
    )

    def draw(records: Pictures) -> list[str]:
        if encoding.image:
            return [_png(pixels.reshape(encoding.image.shape)) for pixels in encoding.decode(records[shown])]
        return [_bars(row) for row in records[shown]]

    def error(records: Pictures) -> float:
        return float(np.linalg.norm((records - examples.originals)[shown], axis=1).sum())

    rows = [Row("Original records", None, draw(examples.originals)), Row("Blind guess", None, draw(examples.blind))]
    for title, records in (("without", examples.unprotected), ("with", examples.protected)):
        if records is not None:
            closer = max(0.0, 1 - error(records) / error(examples.blind)) if error(examples.blind) else 0.0
            rows.append(Row(f"Rebuilt {title} protection", closer, draw(records)))
    return Gallery(examples.attacker, tuple(examples.labels[index] for index in shown), rows)

"""Convolutions under a dense head, with hand-written first and second derivatives.

The head's gradients stay factored. A convolution's is a sum over places, so each record's is written out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from fedpac.errors import InputError
from fedpac.models.convolution import Stage, chosen, spread
from fedpac.models.dense import DenseNetwork, DensePass, mask_slope
from fedpac.models.factors import Factors, Parameters, summed_like
from fedpac.models.layout import Layout, Shape
from fedpac.models.network import Network
from fedpac.randomness import TrialStreams

CNN = "cnn"

_TILE_FLOATS = 600_000  # Of patches at a time, so that they stay in a CPU's cache.
_GPU_TILE_FLOATS = 2**27
_KEPT_FLOATS = 4_000_000  # More patches than this are looked up again instead of kept.
_WIDEST_MAP = 10
_CHANNELS = (8, 16)
_HIDDEN = 32
_SMALLEST_SIDE = 4


@dataclass(eq=False)
class _Step:
    """What one stage did to one tile of records. Tensors are [record, ...]."""

    stage: Stage
    weights: Tensor  # [record, channel, patch size]
    given: Tensor
    kept: Tensor | None  # Its patches.
    shares: Tensor | None  # See `Stage.pooled`.
    before: Tensor  # The ReLU.
    mask: Tensor
    unmasked: Tensor = field(init=False)  # The error after the ReLU.
    error: Tensor = field(init=False)  # Of the convolution's map.

    @property
    def patches(self) -> Tensor:
        return self.stage.patches(self.given) if self.kept is None else self.kept


@dataclass(frozen=True)
class _Grid:
    """Lays trials, views and records along one axis, and back."""

    trials: int
    views: int
    records: int

    def __len__(self) -> int:
        return self.trials * self.views * self.records

    def rows(self, tensor: Tensor) -> Tensor:
        """From [trial, view, width, record] to [row, width]."""
        return tensor.mT.expand(self.trials, self.views, self.records, -1).reshape(len(self), -1)

    def columns(self, rows: Tensor) -> Tensor:
        return rows.view(self.trials, self.views, self.records, -1).mT

    def tiles(self, size: int) -> Iterator[slice]:
        return (slice(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def weights_in(self, tile: slice, layer: Tensor, stage: Stage) -> Tensor:
        """As [row, channel, patch size]."""
        first, last = tile.start // self.records, (tile.stop - 1) // self.records
        if layer.shape[:2] == (1, 1):
            first = last = 0
        each = layer.expand(self.trials, self.views, -1, -1).reshape(-1, stage.channels, stage.patch_size)
        if first == last:
            return each[first].expand(tile.stop - tile.start, -1, -1)
        return each.index_select(0, torch.arange(tile.start, tile.stop, device=layer.device) // self.records)


@dataclass(frozen=True, eq=False)
class ConvolutionalPass:
    """A `Backpropagation`."""

    gradients: Factors
    features: Tensor
    grid: _Grid
    tiles: list[tuple[slice, list[_Step]]]
    head: DensePass

    def _for_records(self, tiles: list[Tensor]) -> Tensor:
        return summed_like(self.grid.columns(torch.cat(tiles)), self.features).contiguous()

    def record_slope(self) -> Tensor:
        firsts = (steps[0] for _, steps in self.tiles)
        return self._for_records([step.stage.unpatched(step.weights.mT @ step.error) for step in firsts])

    def pull_back(self, slope: Factors, softness: float = 0.0) -> Tensor:
        """The slope is a change of the weights. Carry its effect up the stages, and that effect's slope down."""
        depth, grid = len(self.tiles[0][1]), self.grid
        changes = [grid.rows(each) for each in slope.errors[:depth]]
        effects, mask_slopes = [], []
        for tile, steps in self.tiles:
            effect = None
            for step, change in zip(steps, changes, strict=True):
                maps = change[tile].view_as(step.weights) @ step.patches
                if effect is not None:
                    maps.baddbmm_(step.weights, step.stage.patches(effect, with_bias=False))
                pooled = chosen(maps, step.shares)
                if softness:
                    mask_slopes.append(mask_slope(step.before, step.weights, softness).mul_(step.unmasked).mul_(pooled))
                effect = pooled.mul_(step.mask).flatten(1)
            effects += [] if effect is None else [effect]
        slope.errors[depth].add_(self.head.weights[0][..., :-1] @ grid.columns(torch.cat(effects)))
        above = grid.rows(self.head.pull_back(Factors(slope.errors[depth:], slope.inputs[depth:]), softness))
        found = []
        for tile, steps in reversed(self.tiles):
            upstream = above[tile]
            for step, change in zip(reversed(steps), reversed(changes), strict=True):
                pooled = upstream.view_as(step.mask) * step.mask
                maps = spread(pooled.add_(mask_slopes.pop()) if softness else pooled, step.shares)
                both = torch.cat([step.weights, change[tile].view_as(step.weights)], 1)
                upstream = step.stage.unpatched(both.mT @ torch.cat([maps, step.error], 1))
            found.append(upstream)
        return self._for_records(found[::-1])


@dataclass(frozen=True)
class ConvolutionalNetwork(Network):
    stages: tuple[Stage, ...]
    head: DenseNetwork

    @classmethod
    def for_images(cls, shape: Shape, classes: int) -> "ConvolutionalNetwork":
        """The built-in `cnn`. It is small, because noise grows with the count of weights, and a plan's time too.

        The first stride brings any image down to ten places a side at most.
        """
        if len(shape) < 2 or min(shape[:2]) < _SMALLEST_SIDE:
            what = "a table" if len(shape) < 2 else f"{shape[0]} by {shape[1]} pixels"
            raise InputError(
                f"The model {CNN!r} needs images of at least {_SMALLEST_SIDE} pixels a side, and the data is {what}. "
                "Use 'mlp:32' or 'linear'."
            )
        height, width, colours = (*shape, 1)[:3]
        down, across = math.ceil(height / _WIDEST_MAP), math.ceil(width / _WIDEST_MAP)
        kernel = (down + 2, across + 2)
        first = Stage((colours, height, width), _CHANNELS[0], kernel, (down, across), (1, 1), channels_last=colours > 1)
        second = Stage(first.out, _CHANNELS[1], (3, 3), (2, 2), (1 - first.out[1] % 2, 1 - first.out[2] % 2))
        return cls((first, second), DenseNetwork((math.prod(second.out), _HIDDEN, classes)))

    @property
    def spec(self) -> str:
        return CNN

    @cached_property
    def layout(self) -> Layout:
        """Named as in `nn.Sequential(Conv2d, ReLU, ..., Flatten, Linear, ReLU, Linear)`."""
        convolutions = (stage.block(str(2 * index)) for index, stage in enumerate(self.stages))
        return Layout((*convolutions, *Layout.sequential(self.head.widths, 2 * len(self.stages) + 1).blocks))

    @property
    def features(self) -> int:
        return math.prod(self.stages[0].given)

    @property
    def record_floats(self) -> int:
        stages = sum(stage.channels * (stage.places + stage.patch_size) for stage in self.stages)
        return (stages + self.features) // 2 + sum(self.head.widths)

    def initial(self, streams: TrialStreams) -> Parameters:
        layers = []
        for stage in self.stages:
            matrix = streams.normal(1, stage.channels, stage.patch_size - 1) * math.sqrt(2 / (stage.patch_size - 1))
            layers.append(torch.nn.functional.pad(matrix, (0, 1)).flatten(2)[..., None])
        return (*layers, *self.head.initial(streams))

    def _forward(self, weights: Parameters, features: Tensor) -> tuple[_Grid, Iterator[tuple[slice, list[_Step]]]]:
        trials, views = map(max, weights[0].shape[:2], features.shape[:2])
        grid = _Grid(trials, views, features.shape[3])
        floats = sum(stage.patch_size * stage.places for stage in self.stages)
        size = max((_GPU_TILE_FLOATS if features.is_cuda else _TILE_FLOATS) // floats, 1)
        rows, keep = grid.rows(features), len(grid) * floats <= _KEPT_FLOATS

        def through(tile: slice) -> list[_Step]:
            steps: list[_Step] = []
            for stage, layer in zip(self.stages, weights, strict=False):
                given = _activations(steps[-1]) if steps else rows[tile]
                own, patches = grid.weights_in(tile, layer, stage), stage.patches(given)
                before, shares = stage.pooled(own @ patches)
                steps.append(_Step(stage, own, given, patches if keep else None, shares, before, before.sign().relu_()))
            return steps

        return grid, ((tile, through(tile)) for tile in grid.tiles(size))

    def logits(self, weights: Parameters, features: Tensor) -> Tensor:
        grid, tiles = self._forward(weights, features)
        tops = grid.columns(torch.cat([_activations(steps[-1]) for _, steps in tiles]))
        return self.head.logits(weights[len(self.stages) :], tops)

    def backpropagate(self, weights: Parameters, features: Tensor, labels: Tensor) -> ConvolutionalPass:
        grid, lazy = self._forward(weights, features)
        tiles = list(lazy)
        tops = grid.columns(torch.cat([_activations(steps[-1]) for _, steps in tiles]))
        head = self.head.backpropagate(weights[len(self.stages) :], tops, labels)
        above = grid.rows(head.record_slope())
        written = [tops.new_empty(len(grid), stage.channels, stage.patch_size) for stage in self.stages]
        for tile, steps in tiles:
            error = above[tile]
            for step, gradient in zip(reversed(steps), reversed(written), strict=True):
                step.unmasked = error.view_as(step.mask)
                step.error = spread(step.unmasked * step.mask, step.shares)
                torch.bmm(step.error, step.patches.mT, out=gradient[tile])
                if step is not steps[0]:
                    error = step.stage.unpatched(step.weights.mT @ step.error)
        body = Factors.written_out([grid.columns(each) for each in written])
        return ConvolutionalPass(body.joined(head.gradients), features, grid, tiles, head)


def _activations(step: _Step) -> Tensor:
    return step.before.relu().flatten(1)

"""A small residual network with GroupNorm for 28 by 28 images: `--model benchmarks/residual_network.py:make`."""

from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.GroupNorm(2, channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.GroupNorm(2, channels),
        )

    def forward(self, images: Tensor) -> Tensor:
        return (images + self.layers(images)).relu()


def make(classes: int) -> nn.Module:
    stem = nn.Conv2d(1, 8, 4, stride=4), nn.GroupNorm(2, 8), nn.ReLU()
    return nn.Sequential(*stem, Block(8), Block(8), nn.Flatten(), nn.Linear(8 * 7 * 7, classes))

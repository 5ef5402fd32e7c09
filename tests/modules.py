"""Models as users write them, for 8 by 8 images of 10 classes unless they say otherwise."""

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 12), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(12, 10))


def pooled_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 3, 3, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(3, 4, (3, 2), dilation=(1, 2)), nn.MaxPool2d((1, 2)), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(12, 9), nn.ReLU(), nn.Linear(9, 10), nn.LogSoftmax(1)),
    )


class Residual(nn.Module):
    def __init__(self, norm=lambda: nn.GroupNorm(2, 4)):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, 2, 1, bias=False)
        self.block = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding="same"), norm(), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3, padding=1, groups=2)
        )
        self.drop, self.head = nn.Dropout2d(0.2), nn.Linear(64, 10)

    def forward(self, x):
        x = self.stem(x).relu()
        out = self.block(x)
        out += x
        return self.head(self.drop(torch.relu_(out)).view(len(x), -1))


def frozen_body():
    """With BatchNorm statistics that are not the defaults."""
    body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten())
    body(torch.randn(16, 1, 8, 8))
    return nn.Sequential(body.eval().requires_grad_(False), nn.Linear(36, 10))


def frozen_weight():
    model = nn.Sequential(nn.Linear(64, 12), nn.Tanh(), nn.Linear(12, 10))
    model[0].weight.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    return model


def tied():
    model = nn.Sequential(nn.Linear(64, 12), nn.ReLU(), *(nn.Linear(12, 12), nn.ReLU()) * 2, nn.Linear(12, 12))
    model[6].weight = model[2].weight
    return model.append(nn.Linear(12, 10, bias=False))


def layer_norm():
    return nn.Sequential(nn.Linear(64, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 10))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.unused = nn.Linear(8, 4), nn.Linear(32, 10), nn.Linear(2, 2)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x.reshape(-1, 8, 8))).flatten(1))


GOOD = {
    each.__name__: each for each in (mlp, pooled_cnn, Residual, frozen_body, frozen_weight, tied, layer_norm, Attention)
}

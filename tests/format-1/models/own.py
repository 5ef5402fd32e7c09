from torch import nn


def make():
    model = nn.Sequential(nn.Linear(11, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 2))
    model[0].bias.requires_grad_(False)
    return model

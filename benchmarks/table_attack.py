"""How many of Adult's cells `fedpac.reconstruct` gets right from one clean gradient of an untrained network.

FEDPAC_TEST_DATA=FOLDER python benchmarks/table_attack.py

The folder holds the UCI file adult.data. Every feature is standardised, the one-hot ones too. A category counts if it
is equal, and a number if it is within 0.319 deviations, after optimal matching. Each batch has a network of its own.
"""

import argparse
import os
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

import fedpac

TOLERANCE = 0.319
AUXILIARY = 3000
HIDDEN = 100


class Table:
    """The complete rows of Adult."""

    def __init__(self, path):
        frame = pd.read_csv(path, header=None, skipinitialspace=True, na_values="?", comment="|").dropna()
        self.labels = torch.tensor(frame.pop(frame.columns[-1]).str.startswith(">").to_numpy(np.int64))
        parts = [pd.get_dummies(frame[[name]]).to_numpy(float) for name in frame]
        ends = np.cumsum([0, *(part.shape[1] for part in parts)])
        self.columns = [slice(*each) for each in pairwise(ends)]
        plain = np.concatenate(parts, 1)
        self.means, self.deviations = plain.mean(0), plain.std(0)
        self.features = torch.tensor((plain - self.means) / self.deviations, dtype=torch.float32)

    def share_right(self, rebuilt, truth):
        """Of the cells of one batch."""
        ours, theirs = rebuilt.numpy()[:, None], truth.numpy()[None]
        right = np.zeros((len(rebuilt), len(truth)))
        for span in self.columns:
            if span.stop - span.start == 1:
                right += np.abs(ours - theirs)[..., span.start] <= TOLERANCE
            else:
                found, real = ((each * self.deviations + self.means)[..., span].argmax(2) for each in (ours, theirs))
                right += found == real
        return right[linear_sum_assignment(right, maximize=True)].mean() / len(self.columns)


def attack_batch(table, auxiliary, others, size, seed):
    """The share of cells that the attack gets right, the share that auxiliary records do, and the CPU time."""
    rows = np.random.default_rng([size, seed]).choice(others, size, replace=False)
    records, labels, width = table.features[rows], table.labels[rows], table.features.shape[1]
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2)
    )
    nn.functional.cross_entropy(model(records), labels).backward()
    gradients = {name: each.grad[None] for name, each in model.named_parameters()}
    started = time.process_time()
    [rebuilt] = fedpac.reconstruct(model, gradients, labels[None], auxiliary=auxiliary, box=None, device="cpu")
    seconds = time.process_time() - started
    return table.share_right(rebuilt, records), table.share_right(auxiliary[0][:size], records), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--file", default="adult.data")
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000)
    arguments = parser.parse_args()
    path = Path(os.environ.get("FEDPAC_TEST_DATA", "")) / arguments.file
    if not path.is_file():
        sys.exit(f"Set FEDPAC_TEST_DATA to a folder that holds the UCI file {arguments.file}.")
    torch.set_num_threads(1)
    table = Table(path)
    known, others = np.split(np.random.default_rng(0).permutation(len(table.labels)), [AUXILIARY])
    auxiliary, seeds = (table.features[known], table.labels[known]), arguments.first_seed + np.arange(arguments.batches)
    print("| batch | cells right | worst batch | with no gradient | CPU-seconds a batch |")
    print("| --- | --- | --- | --- | --- |")
    for size in arguments.sizes:
        right, blind, seconds = np.array([attack_batch(table, auxiliary, others, size, each) for each in seeds]).T
        print(
            f"| {size} | {right.mean():.1%} | {right.min():.1%} | {blind.mean():.1%} | {seconds.mean():.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Federated averaging in `pfl`. `simulation_speed.py` runs this in an environment that has it.

It trains from the records and first weights in a file, saves its last weights, and prints the CPU seconds of
all rounds but the first, in which `pfl` also evaluates every client. Nothing else is evaluated or printed.
"""

import itertools
import json
import sys
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel


class Classifier(torch.nn.Sequential):
    def loss(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self(features), labels)

    @torch.no_grad()
    def metrics(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, Weighted]:
        return {"loss": Weighted(self.loss(features, labels).item(), 1)}


class Clock(TrainingProcessCallback):
    def __init__(self) -> None:
        self.readings: list[float] = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.readings.append(time.process_time())
        return False, Metrics()


def main() -> None:
    job = json.load(sys.stdin)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.empty(31 * 2**20, dtype=torch.uint8)  # As FedPAC does, so that glibc keeps the memory that is freed.
    given = {name: torch.from_numpy(each) for name, each in np.load(job["given"]).items()}
    clients = [Dataset(pair) for pair in zip(given.pop("features"), given.pop("labels"), strict=True)]
    (hidden, width), classes = given["0.weight"].shape, len(given["2.bias"])
    module = Classifier(torch.nn.Linear(width, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, classes))
    module.load_state_dict(given)
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1.0))
    data, clock = FederatedDataset(clients.__getitem__, itertools.cycle(range(len(clients))).__next__), Clock()
    FederatedAveraging().run(
        NNAlgorithmParams(job["rounds"], 10**9, train_cohort_size=len(clients), val_cohort_size=0),
        SimulatedBackend(data, data),
        model,
        NNTrainHyperParams(local_batch_size=None, local_num_epochs=1, local_learning_rate=job["rate"]),
        NNEvalHyperParams(local_batch_size=None),
        [clock],
        send_metrics_to_platform=False,
    )
    np.savez(job["trained"], **{name: each.numpy() for name, each in module.state_dict().items()})
    print(json.dumps(clock.readings[-1] - clock.readings[0]))


if __name__ == "__main__":
    main()

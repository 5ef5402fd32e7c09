"""`plan_mod` and `PlanStrategy`, around an app that knows nothing of FedPAC."""

import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from federation import NOISY, LocalGrid, claims, plan_for, report_in, site_config
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from support import blobs

import fedpac
from fedpac.deployment.arrays import flatten
from fedpac.deployment.protocol import Reason
from fedpac.encryption.key_files import write_keys
from fedpac.errors import FedPACError, InputError
from fedpac.flower import PlanStrategy, plan_mod
from fedpac.results.storage import read_tensors

COUNTS = (20, 12)
WHOLE = "gaussian:clip=0.01,multiplier={},unit=client"


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 200), torch.nn.BatchNorm1d(200), torch.nn.Linear(200, 2))


def make_app(mods=(plan_mod,), spoil=lambda content: None):
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        site = int(context.node_config["site-name"][-1])
        x, y = blobs(COUNTS[site], (0, 1), seed=site)
        model = make_model()
        # By order and not by name, as many apps do.
        given = map(torch.tensor, message.content["arrays"].to_numpy_ndarrays())
        model.load_state_dict(dict(zip(model.state_dict(), given, strict=True)))
        loss = torch.nn.functional.cross_entropy(model(torch.tensor(x).float()), torch.tensor(y))
        loss.backward()
        torch.optim.SGD(model.parameters(), message.content["config"]["lr"]).step()
        metrics = MetricRecord({"num-examples": len(y), "loss": loss.item()})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        spoil(content)
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1, "loss": 0.5})}), reply_to=message)

    return app


class Grid(LocalGrid):
    def send_and_receive(self, messages, timeout):
        return self.pull_messages(list(self.push_messages(messages)))


def grid_for(folder, plan, app=make_app, **more):
    return Grid([site_config(folder, plan, number, site_name=f"site{number}", **more) for number in range(2)], app)


def start(strategy, grid, **more):
    initial = ArrayRecord(make_model().state_dict())
    return strategy.start(grid, initial, timeout=0.01, train_config=ConfigRecord({"lr": 0.1}), **more)


@pytest.mark.parametrize("protection", ["none", "encrypt"])
def test_without_noise_the_model_is_that_of_flowers_own_average(tmp_path, protection):
    plan, is_encrypted = plan_for(protection, COUNTS, rounds=3), protection == "encrypt"
    write_keys(tmp_path)
    grid = grid_for(tmp_path, plan, **({"secret_key": tmp_path / "secret.key"} if is_encrypted else {}))
    strategy = PlanStrategy(plan, out=tmp_path / "run", public_key=tmp_path / "public.key" if is_encrypted else None)
    result = start(strategy, grid)
    plain = start(FedAvg(fraction_evaluate=0), Grid(grid.configs, lambda: make_app(())), num_rounds=3)
    file = tmp_path / ("home1/state" if is_encrypted else "run") / "model.safetensors"
    ours = safetensors.torch.load_file(file)
    assert json.loads(read_tensors(file, "pt")[1]["fedpac-app"]) == {"format": 1}
    with pytest.raises(InputError, match="your own Flower app"):
        fedpac.predict(file, "wine")
    assert ours.pop("1.num_batches_tracked") == 0 and ours["1.running_mean"].abs().max() > 0.1
    for name, each in ours.items():
        assert torch.allclose(each, plain.arrays.to_torch_state_dict()[name], atol=1e-5)
    assert strategy.report.status == "complete" and len(result.arrays) == (0 if is_encrypted else 9)
    assert all(("arrays" in reply.content) != is_encrypted for reply in grid.replies)


def test_every_tensor_is_clipped_and_noised_and_nothing_else_leaves(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)
    sent = []
    for multiplier in (0, 2):
        plan, folder = plan_for(WHOLE.format(multiplier), COUNTS), tmp_path / str(multiplier)
        result = start(
            PlanStrategy(plan, out=folder / "run"),
            grid := grid_for(folder, plan),
            evaluate_fn=lambda *_: MetricRecord({"x": 1}),
        )
        sent.append(grid.uploads(0)[0].upload)
    assert np.linalg.norm(flatten(sent[0])) == pytest.approx(0.01, rel=1e-5)
    assert np.std(flatten(sent[1]) - flatten(sent[0])) == pytest.approx(0.02, rel=0.05)
    assert np.std(sent[1]["1.running_var"]) > 0.015 and "1.num_batches_tracked" not in sent[1]
    assert all(set(reply.content) == {"fedpac", "arrays"} for reply in grid.replies)
    assert claims(folder / "run") == {"epsilon"} and "own training" in report_in(folder / "run")["leakage"]["reason"]
    assert list(result.evaluate_metrics_serverapp) == [1, 2]


@pytest.mark.parametrize("protection", [NOISY, "laplace:clip=1,multiplier=2+encrypt"])
def test_a_clip_for_each_record_is_refused_on_both_sides(tmp_path, caplog, protection):
    plan = plan_for(protection, COUNTS)
    with pytest.raises(InputError, match=r"cannot be done to a finished update.*fedpac export.*unit=client"):
        PlanStrategy(plan, out=tmp_path)
    with pytest.raises(FedPACError, match=Reason.SITE):
        start(PlanStrategy(plan_for("none", COUNTS), out=tmp_path), grid_for(tmp_path, plan))
    assert "cannot be done to a finished update" in caplog.text


def test_another_strategy_gets_neither_an_update_nor_a_score(tmp_path):
    grid = grid_for(tmp_path, plan_for(WHOLE.format(2), COUNTS))
    start(FedAvg(), grid, num_rounds=1)
    assert [reply.error.reason for reply in grid.replies] == [Reason.NOT_TRAINING] * 4


@pytest.mark.parametrize(
    ("spoil", "reason", "logged"),
    [
        (lambda content: content["metrics"].update({"num-examples": 11}), Reason.FEW_RECORDS, "num-examples is 11"),
        (lambda content: content["arrays"].pop("0.bias"), Reason.SITE, "names and shapes"),
        (lambda content: content.pop("arrays"), Reason.SITE, "one ArrayRecord"),
        (lambda content: content["arrays"].update(ArrayRecord({"2.bias": torch.ones(2) / 0})), Reason.SITE, "withheld"),
        (lambda content: int("a patient's name"), Reason.SITE, "a patient's name"),
    ],
)
def test_an_apps_fault_stays_at_the_site(tmp_path, caplog, spoil, reason, logged):
    plan = plan_for(WHOLE.format(2), COUNTS)
    grid = grid_for(tmp_path, plan, lambda: make_app(spoil=spoil))
    with pytest.raises(FedPACError, match="Round 1 could not"):
        start(PlanStrategy(plan, out=tmp_path / "run"), grid)
    assert [reply.error.reason for reply in grid.replies] == [reason] * 2 and logged in caplog.text


def test_the_strategy_refuses_what_the_plan_rules_out(tmp_path):
    write_keys(tmp_path)
    plan = plan_for("encrypt", COUNTS)
    with pytest.raises(InputError, match="server must never have"):
        PlanStrategy(plan, out=tmp_path, public_key=tmp_path / "secret.key")
    strategy = PlanStrategy(plan, out=tmp_path, public_key=tmp_path / "public.key")
    with pytest.raises(InputError, match="has 2 rounds, not 3"):
        start(strategy, Grid([]), num_rounds=3)
    with pytest.raises(InputError, match="never sees the model"):
        start(strategy, Grid([]), evaluate_fn=print)

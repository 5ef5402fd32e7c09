"""Breaching's side of `inversion.py`, in its own environment: it tunes its settings, or attacks with given ones."""

import contextlib
import json
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache
from types import SimpleNamespace

import torch
from inversion_cases import Capture, build, decibels
from safetensors.torch import load_file

warnings.simplefilter("ignore")
import breaching  # noqa: E402  It warns of its own dependencies' versions as it loads.

SEARCH_STEPS = 150
STEPS = (50, SEARCH_STEPS, 600, 2400)
CLOSE_ENOUGH = 0.1  # In dB. A longer run must gain more, so that the peer is not timed on steps that it does not need.


@dataclass(frozen=True)
class Settings:
    """The defaults are those of the `invertinggradients` preset, but for its 24,000 steps and its random start."""

    loss: str = "cosine-similarity"
    penalty: float = 0.2  # Total variation for images, and the squared norm for a table.
    step_size: float = 0.1
    init: str = "randn-trunc"
    steps: int = SEARCH_STEPS


Merit = Callable[[Settings], float]


@cache
def preset():
    with contextlib.redirect_stdout(sys.stderr):
        return breaching.get_attack_config("invertinggradients")


def attack(model: torch.nn.Module, capture: Capture, settings: Settings) -> tuple[torch.Tensor, float]:
    """The records, and the CPU-seconds for each trial."""
    config, shape, rebuilt, seconds = preset().copy(), capture.records.shape[2:], [], 0.0
    is_image = len(shape) == 3
    config.init, config.objective.type = settings.init, settings.loss
    config.optim.update(step_size=settings.step_size, max_iterations=settings.steps, boxed=is_image)
    config.regularization = {"total_variation" if is_image else "norm": {"scale": settings.penalty}}
    torch.manual_seed(0)
    for trial, labels in enumerate(capture.labels):
        gradients = [capture.gradients[name][trial] for name, _ in model.named_parameters()]
        if settings.loss == "euclidean":  # In units of the gradient, so that one penalty suits every batch.
            config.objective.scale = 1 / float(sum(each.square().sum() for each in gradients))
            config.optim.update(signed=None, step_size_decay="cosine-decay")
        attacker = breaching.attacks.prepare_attack(model, torch.nn.CrossEntropyLoss(), config)
        for each in attacker.regularizers if is_image else ():
            each.weight, each.groups = each.weight[: 2 * shape[0]], shape[0]  # It assumes three channels.
        metadata = SimpleNamespace(shape=shape, modality="vision", mean=[0.0], std=[1.0])
        payload = {"parameters": list(model.parameters()), "buffers": [], "metadata": metadata}
        known = {"num_data_points": len(labels), "labels": labels, "local_hyperparams": None}
        started = time.process_time()
        found, _ = attacker.reconstruct([payload], [{"gradients": gradients, "buffers": None, "metadata": known}], {})
        seconds += time.process_time() - started
        rebuilt.append(found["data"])
    return torch.stack(rebuilt), seconds / len(rebuilt)


def search(merit: Merit) -> Settings:
    """One setting at a time: the loss with its penalty, the step size, the start, the penalty again, the steps."""
    options = [Settings(penalty=each) for each in (0.2, 0.02, 0.002)]
    best = max([*options, *(Settings("euclidean", each) for each in (0.1, 0.01, 1e-3, 0.0))], key=merit)
    best = max((replace(best, step_size=each) for each in (0.03, 0.1, 0.3)), key=merit)
    best = max((best, replace(best, init="randn")), key=merit)
    best = max((replace(best, penalty=best.penalty * each) for each in (1, 1 / 3, 3)), key=merit)
    lengths = [replace(best, steps=STEPS[0]), best]
    for steps in STEPS[2:]:
        lengths.append(replace(best, steps=steps))
        if merit(lengths[-1]) < merit(lengths[-2]) + CLOSE_ENOUGH:
            break
    return next(each for each in lengths if merit(each) >= max(map(merit, lengths)) - CLOSE_ENOUGH)


def climb(merit: Merit, start: Settings) -> Settings:
    """The best step size and penalty change with the steps, so look around a longer run too."""
    best = replace(start, steps=max(start.steps, STEPS[2]))
    for name in ("penalty", "step_size"):
        for factor in (1 / 3, 3):
            before = best
            while merit(tried := replace(best, **{name: getattr(best, name) * factor})) > merit(best) + CLOSE_ENOUGH:
                best = tried
            if best != before:
                break
    return best if merit(best) > merit(start) + CLOSE_ENOUGH else start


def read(path: str) -> Capture:
    gradients = load_file(path)
    return Capture(*(gradients.pop(name) for name in ("records", "labels")), gradients, gradients.pop("noise_std"))


def answer(job: dict) -> dict[str, object]:
    model, capture = build(job["model"]), read(job["capture"])
    model.load_state_dict(load_file(job["weights"]))
    if job["is_tuning"]:

        @cache
        def merit(settings: Settings) -> float:
            found = float(decibels(attack(model, capture, settings)[0], capture.records).mean())
            print(f"Breaching, {job['name']}: {found:.1f} dB with {settings}", file=sys.stderr, flush=True)
            return found

        return asdict(climb(merit, Settings(**job["settings"]) if job["settings"] else search(merit)))
    settings = Settings(**job["settings"])
    attack(model, capture.first(1), replace(settings, steps=4))  # Its loss is compiled in the first calls.
    rebuilt, seconds = attack(model, capture, settings)
    return {"decibels": decibels(rebuilt, capture.records).tolist(), "seconds": seconds}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    print(json.dumps([answer(job) for job in json.load(sys.stdin)]))

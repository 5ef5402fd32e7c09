"""What can be seen of one client over a whole run. Clients are drawn alike, so the first stands for each."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedpac.errors import InputError
from fedpac.models.factors import Parameters, flattened
from fedpac.protections.base import Upload
from fedpac.protections.own import Own
from fedpac.training.federation import Round, Setting

_TOLERATED_MISFIT = 2.0  # Times the stated deviation.


@dataclass(frozen=True, eq=False)
class Transcript:
    """Its views are the rounds."""

    weights: Parameters  # That each round started from.
    upload: Upload  # With the protection undone as far as it can be.
    used: Tensor | None  # [trial, round, step, record]
    peer_noise: Parameters | None  # What the other clients add to the upload in an encrypted sum.


def unknown_peers(setting: Setting) -> int:
    """How many other clients' noise hides the first from a client who holds the key.

    That one takes its own noise out. Where more than noise is applied, it is granted the upload by itself.
    """
    protection = setting.client.protection
    return max(setting.clients - 2, 0) if protection.is_encrypted and protection.is_additive else 0


def _first(values: Parameters) -> Parameters:
    return tuple(layer[:, :1].clone() for layer in values)


def _joined(rounds: Iterable[Parameters]) -> Parameters:
    return tuple(torch.cat(layer, 1) for layer in zip(*rounds, strict=True))


def _signal(step: Round) -> Parameters:
    """The uploads as they would be without noise."""
    clean, scale = step.walk.clean, step.upload.scale
    return clean if scale is None else tuple(layer * scale for layer in clean)


def _require_true_likelihood(own: Own, upload: Upload, signal: Parameters) -> None:
    """A likelihood that misleads the attack would make the protection look better than it is."""
    clean = flattened(signal)
    misfit = (flattened(upload.values) - clean).abs_()
    misfit = (misfit - flattened(upload.slack)).clamp_min_(0) if upload.slack else misfit
    found, stated = float(misfit.square().mean().sqrt()), float(torch.as_tensor(upload.variance).mean().sqrt())
    if not found <= _TOLERATED_MISFIT * stated + 1e-3 * float(clean.square().mean().sqrt()):
        raise InputError(
            f"{type(own.protection).__name__}'s likelihood does not describe its uploads: its centre is off by "
            f"{found:.3g} a value beyond its slack, where the deviation is {stated:.3g}. Correct it."
        )


def record_transcript(setting: Setting, rounds: Iterable[Round]) -> Transcript:
    peers, own = unknown_peers(setting), setting.client.protection.find(Own)
    kept: dict[str, list[Parameters]] = {}
    for step in rounds:
        upload = step.upload
        parts = {
            "weights": step.before,
            "values": upload.values,
            "slack": upload.slack,
            "scale": None if upload.scale is None else (upload.scale,),
            "used": None if step.hand.used is None else (step.hand.used,),
            "signal": _signal(step) if own else None,
        }
        if peers:
            pairs = zip(upload.values, _signal(step), strict=True)
            parts["peers"] = tuple((sent - clean)[:, 1 : 1 + peers].sum(1, keepdim=True) for sent, clean in pairs)
        for name, part in parts.items():
            if part:
                kept.setdefault(name, []).append(_first(part))
    whole = {name: _joined(each) for name, each in kept.items()}
    [scale], [used] = whole.get("scale", [None]), whole.get("used", [None])
    seen = setting.client.protection.undo(Upload(whole["values"], upload.variance, scale, whole.get("slack")))
    if own:
        _require_true_likelihood(own, seen, whole["signal"])
    return Transcript(whole["weights"], seen, used, whole.get("peers"))

"""Find all that is wrong with a user's module before any work is done on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd

from fedpac.errors import InputError
from fedpac.models.source import explained, listed
from fedpac.models.tracing import Form

_PROBES = 3
_MIXING = 1e-4  # Of the outputs' size. Less is rounding.
_MIXING_CURE = (
    "Replace it with nn.GroupNorm or nn.LayerNorm, or call .eval() on it to freeze statistics that were learnt on "
    "public data."
)


def probe(features: int, seed: int = 0) -> Tensor:
    """Made-up records, as [record, feature]."""
    return torch.randn(_PROBES, features, generator=torch.Generator().manual_seed(seed), device="cpu")


def _layer(name: str, layer: nn.Module) -> str:
    return f"Layer {name!r} ({type(layer).__name__})" if name else f"The model's own forward ({type(layer).__name__})"


@dataclass
class Verdict:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Whatever FedPAC does that the module by itself would not.
    mixes: bool = False

    def require_none(self, name: str) -> None:
        if len(self.problems) == 1:
            raise InputError(f"The model {name} cannot be used. {self.problems[0]}")
        if self.problems:
            lines = "".join(f"\n- {each}" for each in self.problems)
            raise InputError(f"The model {name} has {len(self.problems)} problems:{lines}")


def _tensor_problems(module: nn.Module) -> Iterator[str]:
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if lazy := [name for name, each in tensors.items() if nn.parameter.is_lazy(each)]:
        yield f"It has lazy tensors with no shape yet: {listed(lazy)}. Call it once on a batch before returning it."
    known = {name: each for name, each in module.named_parameters() if name not in lazy}
    if broken := [name for name, each in known.items() if not each.isfinite().all()]:
        yield f"It has NaN or infinity in {listed(broken)}."
    if odd := [name for name, each in known.items() if each.requires_grad and not each.is_floating_point()]:
        yield f"It trains tensors that are not real numbers: {listed(odd)}."
    if not any(each.requires_grad for each in module.parameters()):
        yield "It has nothing to train. Set requires_grad on its head."


def _settle_modes(module: nn.Module, verdict: Verdict, may_mix: bool) -> None:
    """Put it in evaluation mode, in which the client, the simulator and the attacker compute the same function."""
    layers = dict(module.named_modules())
    dropping = [name for name, each in layers.items() if isinstance(each, _DropoutNd) and each.training and each.p]
    learning = {
        name: each
        for name, each in layers.items()
        if isinstance(each, _NormBase) and (each.training if each.track_running_stats else isinstance(each, _BatchNorm))
    }
    for each in layers.values():
        each.training = False  # Not `eval`, which a module can override.
    for name, each in learning.items():
        if may_mix:
            verdict.mixes |= isinstance(each, _BatchNorm)
            each.track_running_stats, each.running_mean, each.running_var = False, None, None
        elif isinstance(each, _BatchNorm):
            verdict.problems.append(
                f"{_layer(name, each)} mixes the records of a batch, so no record has a gradient of its own to clip or "
                f"to attack, and running statistics would leave a site unprotected. {_MIXING_CURE}"
            )
        else:
            verdict.problems.append(
                f"{_layer(name, each)} keeps running statistics, which would leave a site unprotected. "
                "Set track_running_stats=False."
            )
    if dropping:
        verdict.notes.append(
            f"Dropout is off in {listed(dropping)}. FedPAC runs a model in evaluation mode, in training and in the "
            "attacks alike, so that no luck of a mask passes for privacy."
        )
    if frozen := [name for name, each in layers.items() if isinstance(each, _BatchNorm) and name not in learning]:
        verdict.notes.append(f"The running statistics of {listed(frozen)} are frozen, and no site updates them.")


def _fitting_form(module: nn.Module, forms: Sequence[Form], rows: Tensor, verdict: Verdict) -> Form | None:
    """The first in which the module takes records and gives one row of scores for each."""
    faults = []
    for form in forms:
        try:
            out = module(form.given(rows))
        except Exception as error:
            faults.append(f"On {(len(rows), *form.shape)} it fails with {explained(error)}.")
            continue
        if isinstance(out, Tensor) and out.dim() == 2 and len(out) == len(rows):
            return form
        faults.append(
            f"On {(len(rows), *form.shape)} it returns "
            f"{tuple(out.shape) if isinstance(out, Tensor) else f'a {type(out).__name__}'}."
        )
    verdict.problems.append(f"It must turn a batch of records into a tensor [record, class]. {' '.join(faults)}")
    return None


def _output_problems(logits: Tensor, classes: int | None) -> Iterator[str]:
    if logits.shape[1] < 2 or classes not in (None, logits.shape[1]):
        yield (
            f"Its output is {logits.shape[1]} wide, and the data has {classes or 'two or more'} classes. "
            "It must give one logit for each class, also where there are two."
        )
    elif not logits.isfinite().all():
        yield "Its output holds NaN or infinity."
    elif (logits >= 0).all() and torch.allclose(logits.sum(1), logits.new_ones(())):
        yield "It returns probabilities, and FedPAC applies the cross-entropy to logits. Remove the last softmax."


def _first_outputs(module: nn.Module, batch: Tensor) -> list[tuple[str, Tensor]]:
    """What each layer makes of the first record, in the order in which they finish."""
    seen: list[tuple[str, Tensor]] = []

    def note(name: str, out: object) -> None:
        if isinstance(out, Tensor) and out.dim() and len(out) == len(batch):
            seen.append((name, out[0].clone()))

    hooks = [
        layer.register_forward_hook(lambda layer, _, out, name=name: note(_layer(name, layer), out))
        for name, layer in module.named_modules()
    ]
    module(batch)
    for hook in hooks:
        hook.remove()
    return seen


def _first_to_differ(ours: list[tuple[str, Tensor]], theirs: list[tuple[str, Tensor]]) -> str | None:
    """None where the module's own outputs, which come last, agree."""
    differs = [
        a.shape != b.shape or bool((a.float() - b.float()).norm() > _MIXING * a.float().norm())
        for (_, a), (_, b) in zip(ours, theirs, strict=False)
    ]
    return ours[differs.index(True)][0] if differs[-1] else None


def _behaviour_problems(module: nn.Module, form: Form, rows: Tensor, verdict: Verdict, may_mix: bool) -> Iterator[str]:
    before = {name: each.clone() for name, each in module.state_dict().items()}
    others = torch.cat([rows[:1], 3 * probe(rows.shape[1], seed=1)[1:] + 1])
    first, again, among_others = (_first_outputs(module, form.given(each)) for each in (rows, rows, others))
    after = module.state_dict()
    if changed := [key for key, each in before.items() if not each.nan_to_num().equal(after[key].nan_to_num())]:
        yield f"A pass changes {listed(changed)}, so what is computed from records would leave a site unprotected."
    elif layer := _first_to_differ(first, again):
        yield f"{layer} is random even in evaluation mode. Make that depend on self.training."
    elif layer := _first_to_differ(first, among_others):
        verdict.mixes = True
        if not may_mix and not any(each.startswith(layer) for each in verdict.problems):
            yield f"{layer} mixes the records of a batch, so none has a gradient of its own to clip or to attack."


def validate(
    module: nn.Module, forms: Sequence[Form], features: int, classes: int | None, verdict: Verdict, may_mix: bool
) -> Form | None:
    """Check FedPAC's own copy of a module and settle its modes. Return how it takes its records, if it does."""
    verdict.problems += _tensor_problems(module)
    _settle_modes(module, verdict, may_mix)
    rows = probe(features)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if form := _fitting_form(module, forms, rows, verdict):
            verdict.problems += _output_problems(module(form.given(rows)), classes)
            verdict.problems += list(_behaviour_problems(module, form, rows, verdict, may_mix))
    return form

"""The likeliest of thousands of auxiliary records, found without replaying them all."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedpac.attacks.prior import class_spans, geometric_medians
from fedpac.attacks.view import View
from fedpac.models.factors import dot, over_steps

_MEDIAN_ITERATIONS = 5
_BEYOND_FIRST_LAYER = 4.0  # About what the bias and the later layers add to a record's squared norm in its gradient.


@dataclass(frozen=True)
class Shortlist:
    """Weigh the cells of each class, rank their records by what the first layer says, and replay the best."""

    length: int = 16
    doubt: float = 0.4
    temper: float = 0.7  # Of the log-likelihood. The best of few candidates is less sure than it looks.
    trust: float = 0.5  # In the first layer's reading, which holds the ReLU masks fixed.

    def __call__(self, view: View) -> Tensor:
        view, remainders = view.each_alone(view.blind)
        precision = self.temper * view.precision(self.doubt)
        spans = list(class_spans(view.labels))

        fits, means = [], torch.zeros_like(view.blind)
        errors = means.new_zeros(*view.weights[0].shape[:3], means.shape[3])
        for label, span, has in spans:
            cells = view.prior.cells[label]
            shares = view.replay_shared(cells.centres.T[None, None], view.labels.new_full((1, 1, 1), label))
            fits.append(remainders.fit_pairs(span, shares, view.used).mul_(precision).sum(1))
            weights = (fits[-1] + cells.sizes.log()).softmax(2).mT[:, None] * has
            errors[..., span] += shares.errors[0] @ weights
            means[..., span] += cells.centres.T @ weights

        # With the first layer's errors at their posterior mean, the log-likelihood is quadratic in the record.
        errors = over_steps(errors if view.used is None else errors * view.used, view.rounds)
        curvature = (dot(errors, errors) * precision).sum(1, keepdim=True)
        slope = remainders.first_layer_rows(errors * precision)[:, :, :-1] - curvature * means
        slope -= means * dot(slope, means) / (dot(means, means) + _BEYOND_FIRST_LAYER)  # A clip hides the length.
        linear = slope + curvature * means

        merits, lists = [], []
        tried = view.blind.new_zeros(self.length, *view.blind.shape)
        for (label, span, has), fit in zip(spans, fits, strict=True):
            cells = view.prior.cells[label]
            centres = cells.centres[cells.homes]
            longer = (cells.records.square() - centres.square()).sum(1)
            gain = linear[:, 0, :, span].mT @ (cells.records - centres).T - curvature[:, 0, :, span].mT * longer / 2
            merits.append(fit[..., cells.homes] + self.trust * gain)
            best = merits[-1].topk(min(self.length, len(cells.records)), 2).indices
            lists.append(best)
            tried[: best.shape[2], ..., span] += cells.records[best].permute(2, 0, 3, 1)[:, :, None] * has
        exact = torch.stack([(remainders.fit(view.replay(each).shares) * precision).sum(1)[:, 0] for each in tried], 2)

        rebuilt = view.prior.medians_for(view.labels)
        for (label, span, has), merit, best in zip(spans, merits, lists, strict=True):
            cells = view.prior.cells[label]
            weights = merit.scatter(2, best, exact[:, span, : best.shape[2]]).softmax(2)
            found = geometric_medians(cells.records, weights, _MEDIAN_ITERATIONS, cells.scatter.mean() / 4).mT[:, None]
            # No auxiliary record is the true one, so move on by as much as a cell's records differ.
            variances, bend = cells.variances[:, None], curvature[..., span]
            found = found + (linear[..., span] - bend * found) * variances / (1 + bend * variances)
            rebuilt[..., span] = found.where(has, rebuilt[..., span])
        return view.prior.confine(rebuilt)

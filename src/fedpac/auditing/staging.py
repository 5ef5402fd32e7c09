"""Set up a chunk of trials: train, then hand each attacker what its threat model grants and no more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedpac.attacks.blind import BlindGuess
from fedpac.attacks.observation import Remainders, Uploads
from fedpac.attacks.path import PathFinder
from fedpac.attacks.reading import Reading
from fedpac.attacks.suite import Suite
from fedpac.attacks.view import View, typical_signal
from fedpac.attacks.written_out import WrittenOut, by_record
from fedpac.auditing.bench import Bench
from fedpac.data.split import Records
from fedpac.protections.laplace import Laplace
from fedpac.randomness import TrialStreams
from fedpac.seeds import Seed
from fedpac.training.client import Hand
from fedpac.training.federation import Setting, checked_rounds, draw_clients, gather
from fedpac.training.transcript import record_transcript, unknown_peers

TARGETS_PER_CLASS = 8
_JITTER = 0.05  # Of the prior's spread.


@dataclass(frozen=True, eq=False)
class Truth:
    records: Tensor  # [trial, 1, feature, record], in the order of the view's labels
    is_target: Tensor  # [trial, record]; the others only pad a trial to the chunk's width
    indices: Tensor  # [trial, record] in the pool


def label_order(pool: Records, hand: Tensor) -> Tensor:
    """The order that sorts pool indices [trial, record] by class. Within a class it keeps their random order."""
    return torch.from_numpy(pool.labels[hand.cpu().numpy()]).to(hand.device).argsort(stable=True)


def _targets(labels: Tensor, classes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Among sorted labels [trial, record], the positions to attack, and which of them count."""
    rank = torch.arange(labels.shape[1], device=labels.device) - torch.searchsorted(labels, labels)
    is_target = (rank < TARGETS_PER_CLASS) & torch.isin(labels, labels.new_tensor(classes))
    positions = (~is_target).byte().argsort(stable=True)[:, : TARGETS_PER_CLASS * len(classes)].sort().values
    return positions, is_target.gather(1, positions)


@dataclass(frozen=True, eq=False)
class Run:
    """A chunk of runs, as the simulator knows them. The records are the first client's, sorted by class."""

    bench: Bench
    setting: Setting
    streams: TrialStreams
    indices: Tensor  # [trial, record] in the pool
    hand: Hand  # Its views are the rounds.
    reading: Reading
    find_path: PathFinder

    @classmethod
    def simulate(cls, bench: Bench, setting: Setting, seed: Seed, trials: range) -> "Run":
        pool, client, streams = bench.data.pool, setting.client, TrialStreams(seed, trials, bench.engine.device)
        hands = draw_clients(setting, pool, streams)
        seen = record_transcript(setting, checked_rounds(setting, pool, hands, streams))
        order = label_order(pool, hands[:, 0])
        indices = hands[:, 0].gather(1, order)
        used = None if seen.used is None else seen.used.gather(3, order[:, None, None].expand_as(seen.used))
        # The path is the client's own, so the noise that its peers add to a sum has no part in it.
        find_path = PathFinder(client, seen.weights, setting.learning_rate, Reading.of(seen.upload, client))
        reading = Reading.of(seen.upload, client, seen.peer_noise, unknown_peers(setting))
        return cls(bench, setting, streams, indices, Hand(*gather(pool, indices[:, None]), used), reading, find_path)

    @property
    def used(self) -> Tensor | None:
        """As a view has it."""
        return None if self.hand.used is None else self.hand.used.flatten(1, 2)[:, :, None]

    def server_view(self, blind: BlindGuess) -> View:
        """The server is granted which step used which record, although a real one would have to guess that."""
        client, prior, reading, labels = self.setting.client, self.bench.prior, self.reading, self.hand.labels
        guess = blind(labels)
        start = guess + _JITTER * prior.spread * self.streams.normal_like(guess)
        weights = self.find_path(Hand(guess, labels, self.hand.used))
        return View(
            client,
            weights,
            self.used,
            Uploads(reading.centre),
            reading.variance,
            typical_signal(client, weights, prior),
            labels,
            prior,
            guess,
            start,
            reading.sphere,
            None if reading.is_gaussian else reading,
            self.find_path if client.schedule.local_steps > 1 else None,
        )

    def informed_view(self, records: Tensor, labels: Tensor, used: Tensor | None, guess: Tensor, held: bool) -> View:
        """For each of these records, the upload less all the others. If they are not `held`, that is less all.

        With local steps, the gradients are taken along the path of the true records. A real attacker, who knows
        all but one of them, would have to close in on that path as it closes in on the record.
        """
        client, prior, reading, rounds = self.setting.client, self.bench.prior, self.reading, self.setting.rounds
        weights = self.find_path(self.hand)
        everyone = client.update(weights, self.hand.features, self.hand.labels, self.used).shares.summed(rounds)
        own = client.update(weights, records, labels, used).shares
        own = own if held else own.scaled(records.new_zeros(()))
        observation: Remainders | WrittenOut
        if is_factored(self.setting):
            # The upload less all records but one is the upload less all of them, plus that one.
            observation = Remainders(tuple(map(torch.sub, reading.centre, everyone)), own)
        else:
            pairs = zip(everyone, by_record(own, rounds), strict=True)
            reading = reading.less(tuple(each.neg_().add_(whole[:, :, None]) for whole, each in pairs))
            observation = WrittenOut(reading.centre)
        signal, exact = typical_signal(client, weights, prior), None if reading.is_gaussian else reading
        view = View(
            client,
            weights,
            used,
            observation,
            self.reading.variance,
            signal,
            labels,
            prior,
            guess,
            guess,
            reading.sphere,
            exact,
        )
        return view.around(view.replay(guess).shares) if exact else view

    def targets(self, classes: Sequence[int]) -> tuple[Truth, Tensor, Tensor | None]:
        """The informed attacker's targets, their labels, and the steps that used them."""
        positions, is_target = _targets(self.hand.labels[:, 0], classes)
        indices, used = self.indices.gather(1, positions), self.used
        records, labels = gather(self.bench.data.pool, indices[:, None])
        if used is not None:
            used = used.gather(3, positions[:, None, None].expand(-1, used.shape[1], -1, -1))
        return Truth(records, is_target, indices), labels, used


def is_factored(setting: Setting) -> bool:
    """Whether the informed attacker's observation can stay factored."""
    client = setting.client
    return client.schedule.local_steps == 1 and client.protection.is_additive and not client.protection.find(Laplace)


def stage(bench: Bench, setting: Setting, suite: Suite, seed: Seed, trials: range) -> tuple[View, Truth]:
    run = Run.simulate(bench, setting, seed, trials)
    if suite.attacker == "server":
        is_target = torch.ones_like(run.indices, dtype=torch.bool)
        return run.server_view(suite.blind), Truth(run.hand.features, is_target, run.indices)
    truth, labels, used = run.targets(suite.classes or range(bench.data.classes))
    return run.informed_view(truth.records, labels, used, suite.blind(labels), held=True), truth


def decoys(bench: Bench, truth: Truth, seed: Seed, trials: range) -> Tensor:
    """Other records with the same labels: from the rest of the pool, or auxiliary where a class has none."""
    pool, auxiliary, drawn = bench.data.pool, bench.data.auxiliary, []
    for trial, held in zip(trials, truth.indices.cpu().numpy(), strict=True):
        others = np.setdiff1d(np.arange(len(pool)), held)
        others = seed.child(trial, "decoys").generator().permutation(others)
        rows = []
        for label, count in zip(*np.unique(pool.labels[held], return_counts=True), strict=True):
            alike = pool.features[others[pool.labels[others] == label][:count]]
            alike = alike if len(alike) else auxiliary.features[auxiliary.labels == label]
            rows.append(alike[np.arange(count) % len(alike)])
        drawn.append(np.concatenate(rows))
    return torch.from_numpy(np.stack(drawn)).mT[:, None].to(bench.engine.device)


def trial_floats(bench: Bench, setting: Setting, suite: Suite) -> int:
    """About how many numbers one attack trial keeps in memory at its peak."""
    network = setting.client.network
    samples = attacked = setting.client.samples
    if suite.attacker == "informed":
        attacked = min(samples, TARGETS_PER_CLASS * (len(suite.classes) or bench.data.classes))
    # Auxiliary records are replayed beside the attacked ones, but without their slopes.
    replayed = max(samples, suite.most_replayed(bench.prior))
    steps, parameters = setting.client.schedule.local_steps, network.parameter_count
    per_round = steps * ((14 * attacked + 5 * replayed) * sum(network.widths[1:]) + 6 * parameters)
    if steps > 1 or (suite.attacker == "informed" and not is_factored(setting)):
        pairs = min(attacked, 2 * attacked // bench.data.classes + TARGETS_PER_CLASS) * replayed
        per_round += 8 * attacked * parameters + 2 * pairs * max(network.widths[1:]) + 3 * replayed * steps**2
    prior = attacked * bench.data.width * (bench.data.classes + 10)
    return setting.round_floats + setting.rounds * per_round + prior

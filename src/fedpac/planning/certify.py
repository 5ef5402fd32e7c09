"""The certificate: test the pilot's candidates in their fixed order, on fresh seeds and the test part."""

from dataclasses import dataclass

from fedpac.auditing.bench import Bench
from fedpac.auditing.leakage import Evidence
from fedpac.auditing.utility import Comparison, compare
from fedpac.data.split import Records
from fedpac.errors import DivergedError
from fedpac.planning.pilot import Proposal
from fedpac.sections import Candidate, Caps, Outcome
from fedpac.seeds import Seed
from fedpac.stats.sequence import fixed_sequence
from fedpac.training.federation import Setting
from fedpac.training.reference import Reference


@dataclass(frozen=True, eq=False)
class Certificate:
    """The evidence on the smallest candidate that passed, or on the safest one if none did."""

    passed: bool
    evidence: list[Evidence]
    comparison: Comparison
    candidates: tuple[Candidate, ...]


class _Test:
    """One candidate's tests. Every candidate gets the same seeds, which the fixed sequence allows: a
    run of luck then counts once for the whole list, and not once for each entry."""

    def __init__(
        self,
        bench: Bench,
        proposal: Proposal,
        setting: Setting,
        reference: Reference,
        test: Records,
        seed: Seed,
    ) -> None:
        bench.engine.progress.stage(f"Certifying {setting.client.samples} records per client")
        bench.engine.progress.expect(sum(planned for _, planned in proposal.tests))
        self.comparison = compare(bench, setting, reference, test, seed.child("utility"))
        self.evidence = [Evidence(bench, setting, suite, seed.child("leakage"), n) for suite, n in proposal.tests]

    def outcome(self, caps: Caps, to_the_end: bool) -> Outcome:
        if not self.comparison.summary().meets(caps.max_utility_loss):
            return "failed utility"
        for index, evidence in enumerate(self.evidence):
            try:
                self.evidence[index] = evidence.finished() if to_the_end else evidence.until_decided(caps.max_leakage)
            except DivergedError:
                return "failed utility"
            if not self.evidence[index].holds(caps.max_leakage):
                return "failed leakage"
        return "passed"


def certify(
    bench: Bench, proposal: Proposal, caps: Caps, reference: Reference, test: Records, seed: Seed
) -> Certificate:
    tests: dict[Setting, _Test] = {}
    outcomes: dict[Setting, Outcome] = {}

    def passes(setting: Setting, to_the_end: bool = False) -> bool:
        if setting not in tests:
            tests[setting] = _Test(bench, proposal, setting, reference, test, seed)
        outcomes[setting] = tests[setting].outcome(caps, to_the_end)
        return outcomes[setting] == "passed"

    passed = fixed_sequence(proposal.ladder, passes)
    # Trials stop once they pass, which flatters their mean. The reported candidate runs them all, and
    # gives way to the one before it in the rare case that its mean then lies over the cap.
    bench.engine.progress.stage("Finishing the planned trials")
    winner = next((setting for setting in reversed(passed) if passes(setting, to_the_end=True)), None)
    reported = tests[winner or proposal.ladder[0]]
    candidates = tuple(
        Candidate(
            samples=each.client.samples,
            learning_rate=each.learning_rate,
            outcome=outcomes.get(each, "not reached"),
        )
        for each in proposal.ladder
    )
    return Certificate(
        winner is not None, [each.finished() for each in reported.evidence], reported.comparison, candidates
    )

"""What a verdict rests on and leaves out, in sentences that every result carries."""

from fedpac.sections import GOOD_RUN_SHARE, Leakage, Scope

_SERVER = (
    "The server follows the protocol. It sees every upload, and knows the model, the protection and the labels. "
    "A server that tampers with the model is not covered."
)
_EPSILON = (
    "Epsilon holds against every attacker, for zeroing one record. It covers the training run, not the planning "
    "or the stored encoding, and a person with several records is protected less."
)


def for_measurement(leakage: Leakage, scope: Scope, has_epsilon: bool, is_plan: bool) -> tuple[str, ...]:
    sentences = [
        "The leakage bound covers the rebuilding of a record's features. It does not cover its label, or whether "
        "a person took part: both come far more easily.",
        "Leakage is an average. Single records, or single columns, can come out much better than it suggests.",
        f"It holds for the attacks that were run, with their budget and {scope.auxiliary_records:,} auxiliary "
        "records. A stronger attacker may do better.",
        _SERVER,
        f"The figures hold for clients drawn at random from these {scope.pool_records:,} pool records, and for "
        "exactly this model, rounds, learning rate, protection and number of records.",
        f"The utility bound holds for at least {GOOD_RUN_SHARE:.0%} of runs, on records like the "
        f"{scope.test_records:,} test records.",
    ]
    if not leakage.informed:
        sentences.insert(0, "Only the server's attack was run. One who knows the other records may rebuild far more.")
    if not leakage.server:
        sentences.append("Only the informed attacker was run. It knows all that the server does, and more.")
    if has_epsilon:
        sentences.append(_EPSILON)
    if is_plan:
        sentences.append("Planning again on the same test records adds to the chance of a wrong certificate.")
    return tuple(sentences)


def for_training(has_epsilon: bool) -> tuple[str, ...]:
    sentences = [
        "No attack was run, so this says nothing about leakage.",
        "The test error is that of one run.",
    ]
    if has_epsilon:
        sentences += [
            _EPSILON,
            "This is a simulation, and its noise comes from the seed. The saved model has no privacy guarantee.",
        ]
    return tuple(sentences)

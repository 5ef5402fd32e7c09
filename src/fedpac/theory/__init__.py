"""The statements of "Probably Approximately Correct Federated Learning", as printed and as corrected.

Pure functions of numbers, with no torch. FedPAC evaluates them, and never plans with them.
"""

from fedpac.theory.aggregation import distortion
from fedpac.theory.cover import covering
from fedpac.theory.evaluation import Evaluation
from fedpac.theory.generalisation import encryption, utility
from fedpac.theory.learnability import attacker_samples, unlearnable
from fedpac.theory.privacy import gdp_leakage, leakage
from fedpac.theory.tradeoffs import protector_samples, randomization, trade_off

__all__ = [
    "Evaluation",
    "attacker_samples",
    "covering",
    "distortion",
    "encryption",
    "gdp_leakage",
    "leakage",
    "protector_samples",
    "randomization",
    "trade_off",
    "unlearnable",
    "utility",
]

"""A plan on Flower: the two halves of an exported app, and a mod and a strategy for an app that exists."""

from importlib.util import find_spec

if find_spec("flwr") is None:
    raise ModuleNotFoundError(
        "fedpac.flower needs Flower, from the extra fedpac[flower]. In FedPAC's folder: pip install '.[flower]'"
        "\nWithout that folder: pip install 'filelock>=3.13' 'flwr>=1.42,<1.43'",
        name="flwr",
    )

from fedpac.flower.client import client_app
from fedpac.flower.mod import plan_mod
from fedpac.flower.server import server_app
from fedpac.flower.strategy import PlanStrategy

__all__ = ["PlanStrategy", "client_app", "plan_mod", "server_app"]

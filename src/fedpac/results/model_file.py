"""`model.safetensors`: the weights, with all that it takes to apply them to raw records."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.torch
import torch

from fedpac.data.encoding import Encoding
from fedpac.errors import InputError
from fedpac.models.choice import network_for
from fedpac.models.factors import Parameters
from fedpac.models.network import Network
from fedpac.results.storage import parse_section
from fedpac.sections import Section

MODEL_FILE = "model.safetensors"
_KEY = "fedpac"


class _About(Section):
    format: Literal[1] = 1
    model: str
    fingerprint: str | None = None
    encoding: Encoding


@dataclass(frozen=True, eq=False)
class TrainedModel:
    network: Network
    weights: Parameters
    encoding: Encoding

    def to_bytes(self) -> bytes:
        about = _About(model=self.network.spec, fingerprint=self.network.fingerprint, encoding=self.encoding)
        fields = about.model_dump(exclude=None if about.fingerprint else {"fingerprint"})
        return safetensors.torch.save(self.network.state(self.weights), {_KEY: json.dumps(fields)})


def read_model(path: Path, model: object = None) -> TrainedModel:
    """Given the file or its folder. `model` is the user's own, which a file can name and never holds."""
    name = repr(str(path))
    try:
        path = path / MODEL_FILE if path.is_dir() else path
        name = repr(str(path))
        path.open("rb").close()  # For the system's own words on what is wrong.
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            state = {each: file.get_tensor(each) for each in names}
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or 'it is not a regular file'}.") from None
    except (safetensors.SafetensorError, ValueError):
        raise InputError(f"{name} is damaged, or is no safetensors file. `fedpac train` writes one.") from None
    if _KEY not in metadata:
        raise InputError(f"{name} is not a FedPAC model: it does not carry an encoding.")
    about = parse_section(metadata[_KEY], name, _About, "model")
    shape, classes = about.encoding.shape, len(about.encoding.classes)
    network = network_for(about.model, about.fingerprint, model, shape, classes, state, is_trained=True)
    for each, wanted in network.layout.shapes.items():
        if each not in state or state[each].shape != wanted or not state[each].is_floating_point():
            raise InputError(f"{name} is damaged: its model {about.model} needs numbers {each!r} of shape {wanted}.")
    weights = tuple(layer.float() for layer in network.weights_of(state))
    if not all(torch.isfinite(layer).all() for layer in weights):
        raise InputError(f"{name} is damaged: a weight is NaN or infinite.")
    return TrainedModel(network, weights, about.encoding)

"""Arrays and a few fields in one safetensors file, with a checksum: the server's checkpoint, a site's last upload."""

import json
from pathlib import Path
from typing import TypeVar

import safetensors.numpy

from fedpac.deployment.arrays import Arrays, digest
from fedpac.errors import InputError
from fedpac.results.storage import Document, parse_document, read_tensors

Fields = TypeVar("Fields", bound=Document)


def pack(fields: Document, **groups: Arrays) -> bytes:
    """The arrays are stored by number and listed by name, since an app may count on their order."""
    names = json.dumps({group: list(arrays) for group, arrays in groups.items()})
    ordered = (each for arrays in groups.values() for each in arrays.values())
    tensors, about = {str(number): each.copy() for number, each in enumerate(ordered)}, fields.model_dump_json()
    return safetensors.numpy.save(tensors, {"about": about, "names": names, "sha256": digest(tensors, about, names)})


def unpack(path: Path, model: type[Fields], kind: str) -> tuple[Fields, dict[str, Arrays]]:
    name, (tensors, metadata) = repr(str(path)), read_tensors(path, "np")
    about, names = metadata.get("about", "{}"), metadata.get("names", "")
    fields = parse_document(about, name, model, kind)
    if metadata.get("sha256") != digest(tensors, about, names):
        raise InputError(f"{name} is damaged: its checksum does not match.")
    ordered = (tensors[str(number)] for number in range(len(tensors)))
    return fields, {group: {each: next(ordered) for each in listed} for group, listed in json.loads(names).items()}

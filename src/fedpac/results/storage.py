"""Reading a result file: its format version first, then its fields."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from fedpac import checks
from fedpac.errors import InputError
from fedpac.sections import Section

FORMAT = 1
_LARGEST_FILE = 64 * 2**20

Loaded = TypeVar("Loaded", bound=Section)


def parse_section(content: str | bytes, name: str, model: type[Loaded], kind: str) -> Loaded:
    """`name` says where the JSON came from. JSON's own reader detects UTF-16 and a BOM."""
    try:
        fields = json.loads(content, object_pairs_hook=checks.unique_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict) or type(version := fields.get("format")) is not int:
        raise InputError(f"{name} is not a FedPAC {kind}: it has no format version that is a whole number.")
    if version > FORMAT:
        raise InputError(f"{name} has format {version}, and this FedPAC reads up to {FORMAT}. Upgrade FedPAC.")
    if "kind" in model.model_fields and fields.get("kind") != kind:
        raise InputError(f"{name} is not a FedPAC {kind}: its kind is {fields.get('kind')!r}.")
    try:
        return model.model_validate_json(json.dumps(fields), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"]) or "its content"
        raise InputError(f"{name} is damaged at {where}: {first['msg']}.") from None


def read_result(path: Path, model: type[Loaded], kind: str) -> Loaded:
    """Read `kind`.json, given the file or its folder."""
    name = repr(str(path))
    try:
        path = path / f"{kind}.json" if path.is_dir() else path
        name = repr(str(path))
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    if len(content) > _LARGEST_FILE:
        raise InputError(f"{name} is over {_LARGEST_FILE // 2**20} MB, so it is not a FedPAC {kind}.")
    return parse_section(content, name, model, kind)

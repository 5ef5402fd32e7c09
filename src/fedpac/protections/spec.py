"""Read a SPEC such as `gaussian:clip=1,multiplier=2.5`."""

from dataclasses import fields

from fedpac import checks
from fedpac.errors import InputError
from fedpac.protections.base import Protection
from fedpac.protections.gaussian import Gaussian
from fedpac.protections.none import Unprotected

PROTECTIONS: dict[str, type[Protection]] = {kind.name: kind for kind in (Unprotected, Gaussian)}


def parse_protection(spec: object) -> Protection:
    if not isinstance(spec, str):
        raise InputError(f"protection must be text such as 'gaussian:clip=1,multiplier=2', not {spec!r}.")
    name, _, listed = spec.partition(":")
    kind = PROTECTIONS[checks.choice("protection", name.strip(), PROTECTIONS)]
    expected = [each.name for each in fields(kind)]
    form = f"{kind.name}:{','.join(f'{key}=NUMBER' for key in expected)}".removesuffix(":")
    arguments: dict[str, float] = {}
    for item in listed.split(",") if listed.strip() else ():
        key, _, value = (part.strip() for part in item.partition("="))
        if key not in expected or key in arguments:
            fault = "twice" if key in arguments else "which it does not take"
            raise InputError(f"protection {spec!r} names {key!r}, {fault}. Write it as {form}.")
        try:
            arguments[key] = float(value)
        except ValueError:
            raise InputError(f"{kind.name}'s {key} must be a number, not {value!r}.") from None
    if missing := [key for key in expected if key not in arguments]:
        raise InputError(f"protection {spec!r} lacks {' and '.join(missing)}. Write it as {form}.")
    return kind(**arguments)

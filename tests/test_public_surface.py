"""`public_surface.txt` is what users may rely on. A line may be added or may grow, and none may lose anything."""

import dataclasses
import inspect
from pathlib import Path

import fedpac
from fedpac.cli.commands import app
from fedpac.data.loading import ReadingOptions
from fedpac.flower.client import NODE_KEYS
from fedpac.protections.spec import MECHANISMS

METHODS = {
    "Plan": ("load", "save", "to_html", "to_json"),
    "Audit": ("load", "save", "to_html", "to_json"),
    "TrainingRun": ("load", "save", "to_html", "to_json"),
    "Inspection": ("to_json",),
    "Predictions": ("save", "to_csv", "to_json"),
    "Protection": ("distort", "likelihood"),
    "PlanStrategy": ("start",),
}
BUILT_BY_USERS = ("Likelihood", "PlanStrategy")


def signature(function):
    """With names, kinds and defaults. Annotations name internal types."""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(inspect.Signature(bare))


def of_class(path, kind):
    if issubclass(kind, Exception):
        yield f"{path}({', '.join(base.__name__ for base in kind.__bases__)})"
    elif kind.__name__ in BUILT_BY_USERS:
        yield path + signature(kind)
    else:
        fields = getattr(kind, "model_fields", None) or getattr(kind, "__dataclass_fields__", ())
        names = ("name", "classes", "site_names") if kind is fedpac.Dataset else fields
        assert set(names) <= set(fields)
        yield f"{path}: {' '.join(name for name in names if not name.startswith('_'))}".rstrip()
    yield from (f"{path}.{name}{signature(getattr(kind, name))}" for name in METHODS.get(kind.__name__, ()))


def of_module(module):
    for name in module.__all__:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.ismodule(value):
            yield from of_module(value)
        else:
            yield from of_class(path, value) if inspect.isclass(value) else [path + signature(value)]


def of_commands(path, parent):
    for name in sorted(each for each in parent if not each.startswith("-")):
        if parent[name].default_command:
            arguments = parent[name].assemble_argument_collection()
            yield " ".join([path, name, *(each.name for each in arguments if not each.children)])
        yield from of_commands(f"{path} {name}", parent[name])


def surface():
    yield from of_module(fedpac)
    yield from of_module(fedpac.flower)
    yield f"keywords for reading: {' '.join(ReadingOptions.__annotations__)}"
    yield from of_commands("fedpac", app)
    for name, mechanism in MECHANISMS.items():
        yield f"SPEC {name}: {' '.join(each.name for each in dataclasses.fields(mechanism))}"
    yield f"--node-config: {' '.join(NODE_KEYS)}"


def test_the_public_names_keywords_and_flags_are_those_that_were_released():
    assert list(surface()) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()

"""The `export` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import fedpac
from fedpac import defaults

_FOLDER = str(Path(defaults.OUT, "export"))


def export(
    plan: Annotated[str, Parameter(help="A certified plan.json, or the folder that holds it.")],
    /,
    *,
    out: Annotated[str, Parameter(help=f"The folder for the app. Default: {_FOLDER}.")] = _FOLDER,
    json: Annotated[bool, Parameter(help="Print the app's path alone, as JSON.")] = False,
) -> int:
    """Write a Flower app that runs a plan at real sites."""
    from fedpac.results.storage import json_text  # Here, so that `fedpac --help` does not wait for pydantic.

    folder = fedpac.export(plan, out=out)
    if json:
        print(json_text({"kind": "export", "app": str(folder)}), end="")
    else:
        print(
            f"Wrote a Flower app to {folder}.\n\n{folder / 'README.md'} has the steps for the operator and each site."
        )
    return 0

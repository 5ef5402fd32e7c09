"""The `keys` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fedpac import checks, defaults

_FOLDER = str(Path(defaults.OUT, "keys"))


def keys(
    *,
    out: Annotated[str, Parameter(help=f"The folder for the two files. Default: {_FOLDER}.")] = _FOLDER,
    json: Annotated[bool, Parameter(help="Print the fingerprint and the paths alone, as JSON.")] = False,
) -> int:
    """Make the clients' secret key and the server's public one."""
    from fedpac.encryption import key_files  # Here, so that `fedpac --help` does not wait for NumPy.
    from fedpac.results.storage import json_text

    folder = checks.path("--out", out)
    fingerprint = key_files.write_keys(folder)[0].fingerprint
    secret, public = str(folder / key_files.SECRET_FILE), str(folder / key_files.PUBLIC_FILE)
    if json:
        result = {"kind": "keys", "fingerprint": fingerprint, "secret_key": secret, "public_key": public}
        print(json_text(result), end="")
    else:
        print(
            f"Made the keys with fingerprint {fingerprint}.\n\n"
            f"For every client, by a private channel: {secret}\n"
            f"For the server: {public}\n\n"
            "Whoever holds the secret key can read any upload that reaches them. Keep it from the server."
        )
    return 0

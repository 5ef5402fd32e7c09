"""The two key files. They are never overwritten, and the secret one is its owner's alone from the start."""

import base64
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedpac import checks
from fedpac.encryption import bfv
from fedpac.encryption.cipher import PublicKey, SecretKey
from fedpac.errors import FedPACError, InputError
from fedpac.files import prepare_folder

FORMAT = 1
SECRET_FILE = "secret.key"
PUBLIC_FILE = "public.key"
_FIELDS = {"format", "kind", "fingerprint", "context"}
_LARGEST_FILE = 2**20


def _exists(path: Path) -> InputError:
    return InputError(
        f"{str(path)!r} exists, and keys are never overwritten. Choose another folder, or move the old keys away."
    )


def _create(path: Path, mode: int) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        raise _exists(path) from None


def write_keys(folder: str | Path) -> tuple[SecretKey, PublicKey]:
    """Make a fresh pair, write both files or neither, and return it."""
    folder = checks.path("The keys' folder", folder)
    for name in (SECRET_FILE, PUBLIC_FILE):
        if os.path.lexists(folder / name):
            raise _exists(folder / name)
    with_secret, without = bfv.new_contexts()
    secret = SecretKey(with_secret)
    public = PublicKey(without, secret.fingerprint)
    prepare_folder(folder)
    unfinished: list[Path] = []
    try:
        for name, kind, context, mode in (
            (SECRET_FILE, "secret-key", with_secret, 0o600),
            (PUBLIC_FILE, "public-key", without, 0o644),
        ):
            encoded = base64.b64encode(context).decode()
            fields = {"format": FORMAT, "kind": kind, "fingerprint": secret.fingerprint, "context": encoded}
            with os.fdopen(_create(folder / name, mode), "w", encoding="ascii") as file:
                unfinished.append(folder / name)
                file.write(json.dumps(fields, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
        unfinished.clear()
    except OSError as error:
        raise FedPACError(f"Cannot write to {str(folder)!r}: {error.strerror}.") from None
    finally:
        for path in unfinished:
            path.unlink(missing_ok=True)
    return secret, public


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use {str(path)!r}. {error}") from None


def _read(path: Path) -> tuple[bytes, str]:
    """The context and the fingerprint. `kind` is not believed: the key's own type judges the context."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{getattr(error, 'strerror', error)}. `fedpac keys` writes the key files.") from None
    if len(content) > _LARGEST_FILE:
        raise InputError("It is over 1 MB, so it is not a FedPAC key.")
    try:
        fields = json.loads(content, object_pairs_hook=checks.unique_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(f"It is not valid JSON: {error}. Copy it again.") from None
    if not isinstance(fields, dict) or type(version := fields.get("format")) is not int or version < 1:
        raise InputError("It is not a FedPAC key: it has no format version.")
    if version > FORMAT:
        raise InputError(f"It has format {version}, and this FedPAC reads up to {FORMAT}. Upgrade FedPAC.")
    if set(fields) != _FIELDS or fields["kind"] not in ("secret-key", "public-key"):
        raise InputError("It is not a FedPAC key, which has format, kind, fingerprint and context, and nothing else.")
    if not isinstance(fingerprint := fields["fingerprint"], str) or not re.fullmatch("[0-9a-f]{32}", fingerprint):
        raise InputError("Its fingerprint is damaged. Copy it again.")
    try:
        return base64.b64decode(fields["context"], validate=True), fingerprint
    except (ValueError, TypeError):
        raise InputError("Its context is damaged. Copy it again.") from None


def read_secret_key(path: str | Path) -> SecretKey:
    path = checks.path("The secret key's file", path)
    with _naming(path):
        context, fingerprint = _read(path)
        secret = SecretKey(context)
        if secret.fingerprint != fingerprint:
            raise InputError("The key is damaged: it does not match its fingerprint. Copy it again.")
        return secret


def read_public_key(path: str | Path) -> PublicKey:
    path = checks.path("The public key's file", path)
    with _naming(path):
        return PublicKey(*_read(path))


def read_keys(folder: str | Path) -> tuple[SecretKey, PublicKey]:
    """Both keys, for a simulation that plays every role."""
    folder = checks.path("The keys' folder", folder)
    secret, public = read_secret_key(folder / SECRET_FILE), read_public_key(folder / PUBLIC_FILE)
    if secret.fingerprint != public.fingerprint:
        raise InputError(f"The keys in {str(folder)!r} are not a pair. Use the files from one run of `fedpac keys`.")
    return secret, public

"""Packs a chunk for another process. What chunks share goes in parcels, which a worker asks for once and keeps."""

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass

import cloudpickle

from fedpac.engine.naming import Names
from fedpac.errors import InputError


@dataclass(frozen=True)
class Task:
    call: bytes
    parcels: Mapping[str, bytes]  # By name, each after those that it needs.


class Packer:
    def __init__(self, names: Names) -> None:
        self.names = names
        self._packed: dict[str, Task] = {}

    def pack(self, call: object) -> Task:
        """`call` must have been named, which finds what it shares."""
        try:
            return self._pack(call)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Your model or protection cannot be sent to another process: {error}. "
                "Take that part out of it, or run without workers."
            ) from None

    def _pack(self, whole: object) -> Task:
        parcels: dict[str, bytes] = {}

        def parcel_name(value: object) -> str | None:
            if value is whole or not (name := self.names.known(value)):
                return None
            if name.digest not in self._packed:
                self._packed[name.digest] = self._pack(value)
            packed = self._packed[name.digest]
            parcels.update({**packed.parcels, name.digest: packed.call})
            return name.digest

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            persistent_id = staticmethod(parcel_name)

        content = io.BytesIO()
        Pickler(content).dump(whole)
        return Task(content.getvalue(), parcels)


def unpack(content: bytes, opened: Mapping[str, object]) -> object:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            return opened[name]

    return Unpickler(io.BytesIO(content)).load()

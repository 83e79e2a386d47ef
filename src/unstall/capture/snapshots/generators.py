"""Find the random generators that a worker's dataset can reach, and fingerprint their state. Nothing is drawn."""

from __future__ import annotations

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any
from zlib import crc32

from unstall.capture import versions
from unstall.capture.inspection.locations import file_origin
from unstall.capture.inspection.objects import SCALAR_TYPES, members

_MAX_VISITS = 400
_MAX_MEMBERS = 64
_MAX_ITEMS = 16
_MAX_DEPTH = 6
_MAX_GENERATORS = 32
_PLAIN = (*SCALAR_TYPES, type(None))
# Data pipes give all workers one seed on purpose, so that they shuffle alike before they split the data.
_SHARED_ON_PURPOSE = "torch.utils.data.datapipes"

State = tuple[int, int]
"""Of all of it, and of the part that tells one seeding from another and changes seldom or never."""


class Generators:
    """Make it after a worker's first batch, and call `compare` after its second."""

    def __init__(self, dataset: object, collate: object) -> None:
        self._found = [(name, generator, read, read(generator)) for name, generator, read in _find(dataset, collate)]

    def compare(self) -> list[dict[str, object]]:
        """Those that were drawn from in between, and so serve each batch and not only the start of an epoch."""
        return [
            {"name": name, "state": before[0], "lineage": before[1]}
            for name, generator, read, before in self._found
            if read(generator) != before
        ]


def _find(dataset: object, collate: object) -> list[tuple[str, Any, Callable[[Any], State]]]:
    numpy, torch = sys.modules.get("numpy.random"), sys.modules["torch"]
    readers: dict[type, Callable[[Any], State]] = {random.Random: _read_python}
    if versions.is_known("torch"):  # its state is read from the native object's memory
        readers[torch.Generator] = _read_torch
    places_to_look = [("random", vars(random).get("_inst"), 0), ("torch", torch.default_generator, 0)]
    if numpy is not None:
        readers[numpy.Generator] = _read_numpy
        readers[numpy.RandomState] = lambda legacy: _read_bits(legacy._bit_generator.state, None)
        places_to_look.append(("numpy.random", numpy.mtrand._rand, 0))
    places_to_look += [(type(dataset).__name__, dataset, 0), ("collate_fn", collate, 0)]
    found, seen, modules = [], set(), set()
    for name, value, depth in places_to_look:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if (read := readers.get(type(value))) is not None:
            found.append((name, value, read))
        elif depth < _MAX_DEPTH and len(places_to_look) < _MAX_VISITS:
            inside = _inside(value).items()
            places_to_look += [(name + key, inner, depth + 1) for key, inner in inside if type(inner) not in _PLAIN]
            if (module := _user_module(value)) is not None and id(module) not in modules:
                modules.add(id(module))
                places_to_look += [(key, inner, depth) for key, inner in list(module.items()) if type(inner) in readers]
    return found[:_MAX_GENERATORS]


def _inside(value: Any) -> dict[str, Any]:
    """By the text that leads from `value` to each."""
    kind = type(value)
    if kind is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {f".{name}": cell.cell_contents for name, cell in cells if "empty" not in repr(cell)}
    if kind is MethodType:
        return {"": value.__self__}
    if kind is functools.partial:
        return {"": value.func, ".args": value.args, ".keywords": value.keywords}
    if str(kind.__module__).startswith(_SHARED_ON_PURPOSE):
        return {}
    if issubclass(kind, (list, tuple, dict)):  # the keys of a dictionary may be the data's own
        return {f"[{at}]": inner for at, inner in enumerate(members(value, _MAX_ITEMS).values())}
    attributes = members(value, _MAX_MEMBERS)
    shared = {key: inner for key, inner in vars(kind).items() if not key.startswith("_")} if _user_module(value) else {}
    return {
        f".{key}": inner
        for key, inner in {**shared, **attributes}.items()
        if type(inner) is not FunctionType or key in attributes
    }


def _user_module(value: Any) -> dict[str, Any] | None:
    if type(value) is FunctionType:
        namespace = value.__globals__
    else:
        namespace = getattr(sys.modules.get(str(type(value).__module__)), "__dict__", {})
    is_users = (
        namespace.get("__name__") == "__main__" or file_origin(str(namespace.get("__file__") or "<frozen ")) == "user"
    )
    return namespace if is_users else None


def _read_python(generator: random.Random) -> State:
    words = generator.getstate()[1]
    return hash(words) & 0xFFFFFFFF, hash(words[:-1]) & 0xFFFFFFFF


def _read_torch(generator: Any) -> State:
    if generator.device.type != "cpu":  # asking it would start CUDA in a forked process
        return 0, 0
    # `get_state` takes a lock, which stays taken for ever if a thread of the parent held it at the fork. The start
    # of the native object, after its reference counts, has the engine's position.
    return crc32(ctypes.string_at(generator._cdata + 16, 256)), crc32(str(generator.initial_seed()).encode())


def _read_numpy(generator: Any) -> State:
    bits = generator.bit_generator
    # A jumped generator keeps its increment, but gets new entropy.
    return _read_bits(bits.state, getattr(getattr(bits, "seed_seq", None), "entropy", None))


def _read_bits(state: dict[str, Any], entropy: object) -> State:
    parts = {
        key: part.tobytes() if hasattr(part, "tobytes") else str(part).encode() for key, part in state["state"].items()
    }
    whole = crc32(b"".join(parts.values()))
    lasting = parts.get("key") if "pos" in parts else parts.get("inc")  # of the Mersenne Twister, and of PCG
    return whole, whole if lasting is None else crc32(lasting + str(entropy).encode())

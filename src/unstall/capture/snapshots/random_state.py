"""Find the random generators that a worker's dataset can reach, and hash their state. Nothing is drawn from them."""

from __future__ import annotations

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from zlib import crc32

from unstall.capture.inspection import versions
from unstall.capture.inspection.locations import file_origin
from unstall.capture.inspection.objects import SCALAR_TYPES, members

# These bound the search, since a dataset may refer to most of the program.
_MAX_VISITS, _MAX_DEPTH, _MAX_ATTRIBUTES, _MAX_ITEMS, _MAX_GENERATORS = 400, 6, 64, 16, 32
_LEAF_TYPES = (*SCALAR_TYPES, type(None))
# Data pipes give all workers one seed on purpose, so that they shuffle alike before they split the data.
_SHARED_SEED_MODULE = "torch.utils.data.datapipes"
# In torch's native generator, the reference counts come first, and then the engine's position.
_TORCH_STATE_OFFSET, _TORCH_STATE_BYTES = 16, 256


class _StateHashes(NamedTuple):
    state: int
    lineage: int
    """The hash of the part that tells one seeding from another, and changes seldom or never."""


_Reader = Callable[[Any], _StateHashes]


class _Reference(NamedTuple):
    """An object, and the text of the way to it, such as `Images.transform.rng`."""

    name: str
    value: Any
    depth: int = 0


class RandomStateProbe:
    """Remembers the state of a worker's generators. Create it after the first batch, and ask it after the second."""

    def __init__(self, dataset: object, collate: object) -> None:
        self._readers = _state_readers()
        generators = _find_generators(dataset, collate, self._readers)
        self._states = [(generator, self._read(generator)) for generator in generators]

    def list_used_generators(self) -> list[dict[str, object]]:
        """Describe the generators that were drawn from since, and so serve each batch and not only an epoch's start."""
        return [
            {"name": generator.name, "state": before.state, "lineage": before.lineage}
            for generator, before in self._states
            if self._read(generator) != before
        ]

    def _read(self, generator: _Reference) -> _StateHashes:
        return self._readers[type(generator.value)](generator.value)


def _state_readers() -> dict[type, _Reader]:
    """Return the function that hashes the state, for each class of generator that the program may have."""
    readers: dict[type, _Reader] = {random.Random: _hash_python_state}
    if versions.is_known_version("torch"):  # its state is read from the native object's memory
        readers[sys.modules["torch"].Generator] = _hash_torch_state
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        readers[numpy_random.Generator] = _hash_numpy_state
        readers[numpy_random.RandomState] = lambda legacy: _hash_bit_generator(legacy._bit_generator.state, None)
    return readers


def _find_generators(dataset: object, collate: object, readers: dict[type, _Reader]) -> list[_Reference]:
    """Return the global generators, and those that the dataset, the collate function or their modules refer to."""
    queue = [
        _Reference("random", vars(random).get("_inst")),
        _Reference("torch", sys.modules["torch"].default_generator),
    ]
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        queue.append(_Reference("numpy.random", numpy_random.mtrand._rand))
    queue += [_Reference(type(dataset).__name__, dataset), _Reference("collate_fn", collate)]
    generators, seen_objects, seen_modules = [], set(), set()
    for reference in queue:
        name, value, depth = reference
        if id(value) in seen_objects:
            continue
        seen_objects.add(id(value))
        if type(value) in readers:
            generators.append(reference)
        elif depth < _MAX_DEPTH and len(queue) < _MAX_VISITS:
            for step, inner in _list_references(value).items():
                if type(inner) not in _LEAF_TYPES:
                    queue.append(_Reference(name + step, inner, depth + 1))
            if (module := _user_globals(value)) is not None and id(module) not in seen_modules:
                seen_modules.add(id(module))
                queue += [_Reference(key, inner) for key, inner in list(module.items()) if type(inner) in readers]
    return generators[:_MAX_GENERATORS]


def _list_references(value: Any) -> dict[str, Any]:
    """Return the objects that a value refers to, by the text that leads to each, such as `.rng` or `[0]`."""
    cls = type(value)
    if cls is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {f".{name}": cell.cell_contents for name, cell in cells if "empty" not in repr(cell)}
    if cls is MethodType:
        return {"": value.__self__}
    if cls is functools.partial:
        return {"": value.func, ".args": value.args, ".keywords": value.keywords}
    if str(cls.__module__).startswith(_SHARED_SEED_MODULE):
        return {}
    if issubclass(cls, (list, tuple, dict)):  # positions serve for a dictionary too, since its keys may be data
        return {f"[{position}]": inner for position, inner in enumerate(members(value, _MAX_ITEMS).values())}
    attributes = members(value, _MAX_ATTRIBUTES)
    class_attributes = {
        name: inner
        for name, inner in (vars(cls).items() if _user_globals(value) else ())
        if not name.startswith("_") and type(inner) is not FunctionType
    }
    return {f".{name}": inner for name, inner in {**class_attributes, **attributes}.items()}


def _user_globals(value: Any) -> dict[str, Any] | None:
    """Return the globals of the module that defines a function or an object's class, if that is the user's."""
    if type(value) is FunctionType:
        namespace = value.__globals__
    else:
        namespace = getattr(sys.modules.get(str(type(value).__module__)), "__dict__", {})
    file = namespace.get("__file__")
    is_users = namespace.get("__name__") == "__main__" or (file and file_origin(str(file)) == "user")
    return namespace if is_users else None


def _hash_python_state(generator: random.Random) -> _StateHashes:
    _, words, _ = generator.getstate()  # the last word is the position among the others
    return _StateHashes(hash(words) & 0xFFFFFFFF, hash(words[:-1]) & 0xFFFFFFFF)


def _hash_torch_state(generator: Any) -> _StateHashes:
    if generator.device.type != "cpu":  # asking it would start CUDA in a forked process
        return _StateHashes(0, 0)
    # `get_state` takes a lock, which stays taken for ever if a thread of the parent held it at the fork.
    state = ctypes.string_at(generator._cdata + _TORCH_STATE_OFFSET, _TORCH_STATE_BYTES)
    return _StateHashes(crc32(state), crc32(str(generator.initial_seed()).encode()))


def _hash_numpy_state(generator: Any) -> _StateHashes:
    bits = generator.bit_generator
    # A jumped generator keeps its increment, but gets new entropy.
    return _hash_bit_generator(bits.state, getattr(getattr(bits, "seed_seq", None), "entropy", None))


def _hash_bit_generator(state: dict[str, Any], entropy: object) -> _StateHashes:
    parts = {
        key: part.tobytes() if hasattr(part, "tobytes") else str(part).encode() for key, part in state["state"].items()
    }
    whole = crc32(b"".join(parts.values()))
    # What lasts over many draws is the Mersenne Twister's key, and PCG's increment.
    lasting = parts.get("key") if "pos" in parts else parts.get("inc")
    return _StateHashes(whole, whole if lasting is None else crc32(lasting + str(entropy).encode()))

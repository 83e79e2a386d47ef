"""Keep something about the program's objects without touching them: they get pickled, copied, hashed and compared."""

from __future__ import annotations

import atexit
import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class Beside(Generic[T]):
    """`get` takes an object's id. An entry goes when its object does."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}
        self.get = self._values.get
        atexit.register(
            self._values.clear
        )  # or the script's objects would be finalised later than they are by themselves

    def keep(self, owner: object, value: T) -> T:
        """`value` must not refer to `owner`. For an object that allows no weak reference, nothing is kept."""
        if id(owner) not in self._values:
            try:
                weakref.finalize(owner, self._values.pop, id(owner), None).atexit = False
            except TypeError:
                return value
        self._values[id(owner)] = value
        return value

"""Keep something about the program's objects without touching them: they get pickled, copied, hashed and compared."""

from __future__ import annotations

import atexit
import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Beside(Generic[T]):
    """`get` takes an object's id. An entry goes when its object does."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}
        self.get = self._values.get
        _all.add(self)

    def keep(self, owner: object, value: T) -> T:
        """`value` must not refer to `owner`. For an object that allows no weak reference, nothing is kept."""
        if id(owner) not in self._values:
            try:
                weakref.finalize(owner, self._values.pop, id(owner), None).atexit = False
            except TypeError:
                return value
        self._values[id(owner)] = value
        return value

    def clear(self) -> None:
        """Forget all."""
        self._values.clear()


_all: weakref.WeakSet[Beside[Any]] = weakref.WeakSet()


@atexit.register
def _forget_all() -> None:
    """Or the script's objects would be finalised later than they are by themselves."""
    for table in list(_all):
        table.clear()

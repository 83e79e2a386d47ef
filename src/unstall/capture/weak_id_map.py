"""Keep data about the program's objects without touching them, since they get pickled, copied, hashed and compared."""

from __future__ import annotations

import atexit
import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class WeakIdMap(Generic[T]):
    """Maps objects to values by identity. An entry goes when its object does.

    `get` takes the object's `id`, and is the dictionary's own method, because it runs for every element.
    """

    def __init__(self) -> None:
        self._values: dict[int, T] = {}
        self.get = self._values.get
        _all_maps.add(self)

    def put(self, key: object, value: T) -> T:
        """Store and return `value`, which must not refer to `key`. A key that allows no weak reference is ignored."""
        if id(key) not in self._values:
            try:
                weakref.finalize(key, self._values.pop, id(key), None).atexit = False
            except TypeError:
                return value
        self._values[id(key)] = value
        return value

    def clear(self) -> None:
        self._values.clear()


_all_maps: weakref.WeakSet[WeakIdMap[Any]] = weakref.WeakSet()


@atexit.register
def _clear_all_maps() -> None:
    """Drop all values at exit, so that the script's objects are finalised as early as they are without unstall."""
    for id_map in list(_all_maps):
        id_map.clear()

"""Read what the program's objects hold without running any of its code, which may draw random numbers or fill a cache.

So nothing here indexes an object, or asks it for an attribute or its class, unless a built-in type or one of a few
array libraries would answer.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter, itemgetter
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, TypeVar, cast

SCALARS = (str, bytes, int, float, bool)
MAX_DEPTH = 6
_MAX_MEMBERS = 256
_MAX_CLASSES = 512
# Asking these for a size reads a field. Lazy frames, such as Dask's, would compute it.
_EAGER_LIBRARIES = frozenset({
    "builtins", "collections", "array", "numpy", "torch", "jax", "jaxlib", "tensorflow", "cupy", "mlx", "scipy",
    "pandas", "pyarrow", "xarray", "h5py", "anndata", "tensordict", "PIL", "grain",
})  # fmt: skip

F = TypeVar("F", bound=Callable[..., object])


def by_class(function: F) -> F:
    """Remember the answers. They are dropped at exit, since a class keeps its module's objects from being finalised."""
    cached = functools.lru_cache(maxsize=_MAX_CLASSES)(function)
    atexit.register(cached.cache_clear)
    return cast(F, cached)


@by_class
def class_attribute(kind: type, name: str) -> Any:
    """What a class or one of its bases defines by this name, or None."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def package_of(kind: type) -> str:
    """The top-level package that defines a class."""
    return str(kind.__module__).partition(".")[0]


@by_class
def is_plain(kind: type, *names: str) -> bool:
    """Whether reading these attributes of such an object runs only the code of Python or of an array library."""
    for name in (*names, "__getattribute__"):
        owner = next((base for base in kind.__mro__ if name in vars(base)), None)
        owner = owner or next((base for base in kind.__mro__ if "__getattr__" in vars(base)), object)
        if package_of(owner) not in _EAGER_LIBRARIES and type(vars(owner).get(name)) is not MemberDescriptorType:
            return False
    return True


def members(value: object, limit: int = _MAX_MEMBERS) -> dict[Any, Any]:
    """The first `limit` items of a built-in container, or attributes of another object, by key.

    Hashing a key may run the program's code too, so any but a string or an integer is given as its class and place.
    """
    if type(value) is list or type(value) is tuple:
        return dict(enumerate(value[: max(limit, 0)]))
    try:
        pairs = list(itertools.islice(_pairs(value), max(limit, 0)))
    except RuntimeError:  # another thread has changed it
        return {}
    return {key if type(key) in (str, int) else (type(key), at): inner for at, (key, inner) in enumerate(pairs)}


def member_reader(kind: type, key: Any) -> Callable[[Any], Any]:
    """A quick way to `members(value)[key]`, for objects of exactly this class. It may raise, or give None."""
    if type(key) is tuple:
        return lambda value: members(value)[key]
    if kind in (dict, list, tuple):
        return itemgetter(key)
    if issubclass(kind, dict):
        return lambda value: dict.get(value, key)
    if issubclass(kind, (list, tuple)):
        get: Any = list.__getitem__ if issubclass(kind, list) else tuple.__getitem__
        return lambda value: get(value, key)
    if type(slot := class_attribute(kind, key)) is MemberDescriptorType:
        return slot.__get__
    return lambda value: _instance_dict(value)[key]


def length(value: Any) -> int | None:
    """`len(value)`, if that is known without the program's code."""
    kind = type(value)
    for base in (list, tuple, dict):
        if issubclass(kind, base):
            return base.__len__(value)
    if (sizes := shape(value)) is not None:
        return sizes[0] if sizes else None
    is_sized = class_attribute(kind, "__len__") is not None
    return len(value) if is_sized and package_of(kind) in _EAGER_LIBRARIES and is_plain(kind, "__len__") else None


def shape(value: object) -> tuple[int, ...] | None:
    """That of an array, a tensor or a table."""
    if (read := shape_reader(type(value))) is None:
        return None
    try:
        sizes = read(value)
        return tuple(map(int, sizes)) if package_of(type(sizes)) in _EAGER_LIBRARIES and _are_plain(sizes) else None
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):  # as nested and ragged tensors raise
        return None


@by_class
def shape_reader(kind: type) -> Callable[[Any], Any] | None:
    """A quick way to the `shape` of objects of exactly this class. It may raise."""
    if issubclass(kind, SCALARS):
        return None
    if is_tensor(kind):
        return _tensor_shape_reader(kind, sys.modules["torch"])
    if issubclass(kind, array := getattr(sys.modules.get("numpy"), "ndarray", ())):
        return array.shape.__get__  # type: ignore[no-any-return, union-attr]
    if class_attribute(kind, "shape") is None:
        return None if issubclass(kind, (dict, list, tuple)) else member_reader(kind, "shape")
    # A library's property may call a method that a subclass overrides.
    is_slot = type(class_attribute(kind, "shape")) is MemberDescriptorType
    is_safe = is_plain(kind, "shape") and (is_slot or package_of(kind) in _EAGER_LIBRARIES)
    return attrgetter("shape") if is_safe else None


def dtype_name(array: Any) -> str:
    """That of an object that has a `shape`; empty if it has none, or does not tell plainly."""
    if is_tensor(type(array)):
        with sys.modules["torch"]._C.DisableTorchFunction():
            return str(sys.modules["torch"].Tensor.dtype.__get__(array))
    is_safe = package_of(type(array)) in _EAGER_LIBRARIES and class_attribute(type(array), "dtype") is not None
    return str(array.dtype) if is_safe else ""


@by_class
def is_tensor(kind: type) -> bool:
    """Whether it is torch's, or a subclass. Read those within `torch._C.DisableTorchFunction()`."""
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def _tensor_shape_reader(kind: type, torch: Any) -> Callable[[Any], Any]:
    is_base, has_override = kind is torch.Tensor, torch.overrides.has_torch_function_unary

    def read(tensor: Any) -> Any:
        if is_base and not has_override(tensor):
            return tensor.shape
        with torch._C.DisableTorchFunction():  # or a subclass's code would run, or that of a mode
            return torch.Tensor.shape.__get__(tensor)

    return read


def _are_plain(sizes: Iterable[object]) -> bool:
    return all(package_of(type(size)) in _EAGER_LIBRARIES for size in sizes)


def _pairs(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from dict.items(value)
    elif issubclass(kind, (list, tuple)):
        yield from enumerate(list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value))
    elif not issubclass(kind, (type, ModuleType, FunctionType)):
        yield from dict.items(_instance_dict(value))
        for name, slot in _slots(kind):
            try:
                yield name, slot.__get__(value)
            except AttributeError:  # it is not set
                continue


def _instance_dict(value: object) -> dict[str, Any]:
    holder = _dict_holder(type(value))
    found = None if holder is None else holder.__get__(value)
    return found if type(found) is dict else {}


@by_class
def _dict_holder(kind: type) -> Any:
    """A proxy may make `__dict__` a property."""
    holder = class_attribute(kind, "__dict__")
    return holder if type(holder) in (GetSetDescriptorType, MemberDescriptorType) else None


@by_class
def _slots(kind: type) -> list[tuple[str, Any]]:
    fields = (field for base in kind.__mro__ if "__slots__" in vars(base) for field in vars(base).items())
    return [(name, slot) for name, slot in fields if type(slot) is MemberDescriptorType]

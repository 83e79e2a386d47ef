"""Choose the frame of a stack that a user would recognise and could change."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from unstall.runfile.events import Frame

Stack = tuple[Frame, ...]
FunctionKey = tuple[str, str]  # file, qualified name

_TRANSFORM_METHODS = frozenset({"__call__", "forward", "transform", "_transform", "apply"})
_ENTRY_POINTS = frozenset({"__getitem__", "__getitems__", "__iter__", "__next__"})
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_COLLATE = "torch.utils.data._utils.collate"
_MACHINERY = (
    "torch.utils.data.dataloader",
    "torch.utils.data._utils.fetch",
    "torch.utils.data._utils.worker",
    "torchdata.stateful_dataloader",
    "torch.autograd.profiler",
    "torch._ops",
)
# A consumer is in these while it starts, awaits or stops workers, which produces nothing.
_WORKER_DEALINGS = frozenset({"_get_data", "_get_iterator", "_shutdown_workers"})
_RELAYING = (
    "grain._src.python.dataset.transformations.prefetch",
    "grain._src.python.dataset.transformations.process_",
    "torchdata.nodes",
)
_LAZY_READS = (".X", "MapObsView.__getitem__")
_WORKER_LOOPS = ("_worker_loop", "_put_dataset_elements_in_buffer")
_SHARED_HELPER_SHARE = 0.1
_OPENERS = frozenset({"open", "close", "connect", "open_memmap", "open_dataset", "__enter__", "__exit__"})
_HANDLES = ("File", "Reader", "Store", "Connection", "Env", "memmap", "Capture")
_READERS = (
    *("socket", "ssl", "http", "urllib", "urllib3", "requests", "httpx", "aiohttp", "botocore", "fsspec", "s3fs"),
    *("gcsfs", "pathlib", "shutil", "gzip", "bz2", "lzma", "tarfile", "zipfile", "sqlite3", "h5py", "netCDF4", "zarr"),
    *("pyarrow", "lmdb", "safetensors", "soundfile", "tables"),
)
_QUEUES = ("queue", "multiprocessing.connection", "multiprocessing.queues", "multiprocessing.pool")
_READING_MODULES = ("numpy.lib.npyio", "numpy.lib._npyio", "numpy.lib.format", "pandas.io", "torch.serialization")


@dataclass(frozen=True)
class StageFrame:
    """A stack's stage. `frame` is None if the stack holds only a loader's own bookkeeping."""

    frame: Frame | None
    detail: str | None = None


def function_key(frame: Frame) -> FunctionKey:
    """The frame's function; a comprehension belongs to the function around it, and a label to no file."""
    if frame.origin == "label":
        return "", frame.function
    name = frame.function
    while name.endswith(_COMPREHENSIONS) and "." in name:
        name = name.rpartition(".")[0].removesuffix(".<locals>")
    return frame.file, name


def display_name(frame: Frame) -> str:
    """`Blur` for `Blur.__call__`, and `decode` for a function nested in `main`."""
    if frame.origin == "label":
        return frame.function
    name = function_key(frame)[1].rpartition("<locals>.")[2]
    owner, _, method = name.rpartition(".")
    return owner if owner and method in _TRANSFORM_METHODS else name


def deals_with_workers(stack: Stack) -> bool:
    """Whether a consumer with this stack was only managing its worker processes."""
    if any(_method(frame) in _WORKER_DEALINGS and frame.module.startswith(_MACHINERY) for frame in stack):
        return True
    if stack and stack[0].module.startswith("multiprocessing"):  # straight from unstall's own loader
        return True
    caller = next((frame for frame in reversed(stack) if frame.origin != "stdlib"), None)
    return caller is not None and caller is not stack[-1] and caller.module.startswith(_RELAYING)


def is_lazy_read(stack: Stack) -> bool:
    """Whether it is the step that reads a batch here, and not the loader."""
    return bool(stack) and stack[0].module.startswith("anndata") and stack[0].function.endswith(_LAZY_READS)


def starts_worker(stack: Stack) -> bool:
    """Whether a worker with this stack had not come to its first batch yet."""
    return any(frame.function in _WORKER_LOOPS for frame in stack[:3])


def classify_stack(stack: Stack, stage: Frame | None) -> list[str]:
    """Which of the kinds in `stages.Traits` the stack is of."""
    beneath = stack[stack.index(stage) + 1 :] if stage is not None else ()
    calls = [frame for frame in beneath if frame.origin != "user"]
    found = {
        "starting": starts_worker(stack),
        "collating": bool(stack) and stack[-1].collating,
        "opening": any(_opens(frame) for frame in calls[:2]),
        "reading": any(f.module.partition(".")[0] in _READERS or f.module.startswith(_READING_MODULES) for f in calls),
        "native": not calls,
        "receiving": any(frame.module in _QUEUES for frame in stack),
    }
    return [kind for kind, applies in found.items() if applies]


def _opens(frame: Frame) -> bool:
    owner, _, method = frame.function.rpartition(".")
    return method in _OPENERS or (method in ("__init__", "__new__") and owner.endswith(_HANDLES))


def find_shared_helpers(weighted: Iterable[tuple[Stack, float]]) -> frozenset[FunctionKey]:
    """The user's functions that serve several of their stages. It is the callers that tell the stages apart."""
    callers: dict[FunctionKey, Counter[FunctionKey | None]] = defaultdict(Counter)
    for stack, weight in weighted:
        own = list(dict.fromkeys(function_key(frame) for frame in stack if frame.origin == "user"))
        for caller, function in zip([None, *own], own, strict=False):
            callers[function][caller] += round(weight)
    shared = set()
    for function, weights in callers.items():
        notable = [caller for caller, weight in weights.items() if weight >= _SHARED_HELPER_SHARE * weights.total()]
        if len(notable) > 1 and all(c and c[1].rpartition(".")[2] not in _ENTRY_POINTS for c in notable):
            shared.add(function)
    return frozenset(shared)


def choose_stage_frame(stack: Stack, helpers: frozenset[FunctionKey]) -> StageFrame:
    """A label, or else a library's transform, or else the user's innermost function, or else a library's."""
    if stack and stack[-1].origin == "label":
        return StageFrame(stack[-1], display_name(stack[-2]) if len(stack) > 1 else None)
    own = [at for at, frame in enumerate(stack) if frame.origin == "user"]
    beneath = range(own[-1] + 1 if own else 0, len(stack))
    transforms = [at for at in beneath if _is_transform(stack[at])]
    # Python 3.10 does not say which function a comprehension is in, so its caller stands for it.
    own = [at for at in own if stack[at].function not in _COMPREHENSIONS] or own
    at = max(transforms or [at for at in own if function_key(stack[at]) not in helpers] or own, default=None)
    if at is None and (at := _library_function(stack)) is None:
        return StageFrame(None)
    callee = next((frame for frame in stack[at + 1 :] if not frame.function.endswith(_COMPREHENSIONS)), None)
    return StageFrame(stack[at], _call_name(callee) if callee else None)


def _method(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


def _is_transform(frame: Frame) -> bool:
    owner = frame.function.rpartition(".")[0]
    if frame.origin != "library" or _method(frame) not in _TRANSFORM_METHODS or not owner[:1].isupper():
        return False
    # Containers only pass the item on, and the array libraries' callable objects are plumbing.
    package = frame.module.partition(".")[0]
    return not owner.endswith(("Compose", "Sequential")) and package not in ("torch", "numpy", "jax", "PIL")


def _library_function(stack: Stack) -> int | None:
    """The last function of the library that the loader called, before that one calls yet another."""
    chosen: int | None = None
    if starts_worker(stack):
        return None
    for at, frame in enumerate(stack):
        if frame.module == _COLLATE:
            return at
        if frame.module.startswith(_MACHINERY):
            chosen = None  # what came before was a wrapper around this loader
        elif frame.origin == "library" and (chosen is None or _leads_to(stack[chosen], frame)):
            chosen = at
    if chosen is None and stack and not any(frame.module.startswith(_MACHINERY) for frame in stack):
        return len(stack) - 1
    return chosen


def _leads_to(chosen: Frame, frame: Frame) -> bool:
    if chosen.module.startswith("torch.utils.data"):  # Subset and the like pass the index on
        return _method(frame) in _ENTRY_POINTS or frame.function.endswith(_COMPREHENSIONS)
    return frame.module.partition(".")[0] == chosen.module.partition(".")[0]


def _call_name(frame: Frame) -> str:
    name = frame.function.rpartition("<locals>.")[2]
    return name if "." in name or frame.origin == "user" else f"{frame.module.partition('.')[0]}.{name}"

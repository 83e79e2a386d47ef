"""All kinds of function that --source may name, looked at, copied and made to fail."""

import asyncio
import copy
import functools
import gc
import inspect
import itertools
import pickle
import sys
import warnings
import weakref

import joblib
import observing

observing.merge_output()
observing.say(next(iter([1])), "absent" in globals(), "Missing" in dir())
REGISTRY = []


def registered(function):
    REGISTRY.append(function)
    return function


def passing_on(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs)

    return call


@registered
def get_batch(first=0, /, size: int = 4, *more, scale=2, **others) -> list:
    """Some numbers."""
    if first < 0:
        raise ValueError("no such batch")
    if others:
        warnings.warn("what are these?", stacklevel=2)
    return [scale * (first + at) for at in range(size)]


def batches(count=6, held=None):
    del held
    try:
        for at in range(count):
            observing.say("sent", (yield [at] * 4)) if count == 3 else (yield [at] * 4)
        if count == 2:
            raise ValueError("a broken shard")
    except KeyError:
        yield "caught"
    finally:
        if count == 7:
            observing.say("closed")
    return "done"


@passing_on
def decorated():
    yield from batches()


def next(count=2):  # the builtin was used above
    return [count] * 4


class Shards:
    def __iter__(self):
        yield from ([at] * 4 for at in range(6))


class MoreShards(Shards):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class Listed:
    def __iter__(self):
        return iter([[at] * 4 for at in range(6)])


class Teed:
    def __iter__(self):
        return itertools.tee(Listed())[0]


class Counter:
    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        self.count += 1
        if self.count > 6:
            raise StopIteration
        return [self.count] * 4


async def fetch(fails=False):
    await asyncio.sleep(0.001)
    if fails:
        raise ValueError("no answer")
    return [0] * 4


async def stream():
    try:
        for at in range(6):
            await asyncio.sleep(0.001)
            yield [at] * 4
    finally:
        await asyncio.sleep(0.001)
        observing.say("stream closed")


class Answers:
    left = 6

    def __aiter__(self):
        return self

    async def __anext__(self):
        self.left -= 1
        if self.left < 0:
            raise StopAsyncIteration
        return [self.left] * 4


async def asynchronous():
    answers = Answers()
    observing.say(aiter(answers) is answers, [batch async for batch in answers], pickle.dumps(aiter(answers)))
    observing.say(await fetch(), [batch async for batch in stream()])
    with observing.failing("fetch"):
        await fetch(fails=True)
    task = asyncio.ensure_future(fetch())
    await asyncio.sleep(0)
    task.cancel()
    observing.say(await asyncio.gather(task, return_exceptions=True))
    global unfinished
    unfinished = stream()
    observing.say(inspect.isasyncgen(unfinished), await anext(unfinished))


class Farewell:
    def __del__(self, function=get_batch):
        print("at exit", function())


def total(dataset):
    return sum(map(sum, dataset))


for one in (get_batch, batches, decorated, next, Shards.__iter__, MoreShards.__iter__, fetch, stream):
    observing.function(one)
    observing.say(one.__code__.co_filename.startswith(__file__), one.__code__.co_firstlineno)
observing.say(
    get_batch.__code__.co_varnames, REGISTRY[0] is get_batch, pickle.loads(pickle.dumps(REGISTRY)) == REGISTRY
)
observing.say([get_batch(at, scale=3) for at in range(6)], get_batch(1, 2, 3), next(), list(decorated()))
get_batch(unknown=1)
with observing.failing("a call"):
    get_batch(-1)
with observing.failing("a wrong call"):
    batches(1, 2, 3)
with observing.failing("a generator"):
    list(batches(2))

talking, broken_off, argument = batches(3), batches(7), set()
observing.say(talking.send(None), talking.send("hello"), talking.throw(KeyError), list(talking))
holding, reference = batches(held=argument), weakref.ref(argument)
del argument
observing.say(broken_off.__next__(), holding.__next__(), reference(), inspect.getgeneratorstate(holding))
del broken_off
observing.say("after the release")

for name, value in {"function": get_batch, "generator_function": batches}.items():
    observing.copies(name, value)
for dataset in (Shards(), MoreShards(), Listed(), Counter()):
    observing.iterator(iter(dataset))
    observing.say(list(dataset))
    observing.copies(type(dataset).__name__, dataset)
    observing.copies(f"iterator_of_{type(dataset).__name__}", iter(dataset))
observing.say(list(copy.copy(teed := iter(Teed()))), list(teed))
observing.say(joblib.Parallel(n_jobs=2)(joblib.delayed(total)(one) for one in (Shards(), MoreShards())))
asyncio.run(asynchronous())
observing.say([name for name in globals() if name.islower()])
gc.collect()
farewell = Farewell()
observing.say(sys.getprofile(), sys.gettrace())
get_batch(-1)

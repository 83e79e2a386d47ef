"""The wait for an asynchronous source is the training task's, whichever task fetches."""

import pytest
from noise import despite_noise
from pytest import approx

PROGRAM = """
    import asyncio, json, sys, time
    import unstall

    PATTERN, (LOADING, STEP), BLOCKS = sys.argv[1], map(float, sys.argv[2:4]), sys.argv[4] == "blocking"
    COUNT, waits = 30, []

    async def download():
        await asyncio.sleep(LOADING)

    async def get_batch():
        await download()
        return ["sample"] * 8

    async def stream():
        for _ in range(COUNT):
            await download()
            yield ["sample"] * 8

    def blocking_stream():
        for _ in range(COUNT):
            time.sleep(LOADING)
            yield ["sample"] * 8

    async def timed(awaitable):
        began = time.monotonic()
        await awaitable
        waits.append(time.monotonic() - began)

    async def heartbeat():
        while True:
            await asyncio.sleep(0.003)

    async def produce(queue):
        for _ in range(COUNT):
            await queue.put(await asyncio.wait_for(get_batch(), 60))

    async def main():
        beating, queue = asyncio.create_task(heartbeat()), asyncio.Queue(2)
        ahead = {"queue": lambda: produce(queue), "ahead": get_batch}.get(PATTERN)
        ahead = ahead and asyncio.create_task(ahead())
        source = {"watched": lambda: unstall.watch(stream()), "thread": blocking_stream}.get(PATTERN, stream)()
        takes = {
            "direct": get_batch,
            "ahead": lambda: ahead,
            "queue": queue.get,
            "gather": lambda: asyncio.gather(get_batch(), get_batch()),
            "thread": lambda: asyncio.to_thread(next, source),
        }
        for number in range(COUNT // 2 if PATTERN == "gather" else COUNT):
            await timed(takes.get(PATTERN, lambda: anext(source))())
            if PATTERN == "ahead" and number < COUNT - 1:
                ahead = asyncio.create_task(get_batch())
                await asyncio.sleep(0)
            time.sleep(STEP) if BLOCKS else await asyncio.sleep(STEP)

    if PATTERN == "run":
        for _ in range(COUNT):
            asyncio.run(timed(get_batch()))
            time.sleep(STEP)
    else:
        asyncio.run(main())
    print(json.dumps(sum(waits[1:])))  # the first holds unstall's own start
"""
SOURCES = {"stream": "stream", "watched": None, "thread": "blocking_stream"}


def measure(run_source, pattern, *arguments):
    source = SOURCES.get(pattern, "get_batch")
    outcome = run_source(PROGRAM, pattern, *arguments, options=("--source", source) if source else ())
    assert (outcome.loader.batches, outcome.loader.samples) == (30, 240)
    assert outcome.loader.wait_seconds - outcome.loader.first_batch_seconds == approx(
        outcome.printed, rel=0.1, abs=0.06
    )
    return outcome


@despite_noise
@pytest.mark.parametrize("pattern", ["direct", "stream", "watched", "ahead", "queue", "gather", "run", "thread"])
@pytest.mark.parametrize("step", ["blocking", "awaited"])
def test_a_slow_source(run_source, pattern, step):
    outcome = measure(run_source, pattern, 0.03, 0.008, step)
    assert outcome.report.verdict == "input-bound"
    assert outcome.loader.stages[0].name == ("blocking_stream" if pattern == "thread" else "download")


@despite_noise
@pytest.mark.parametrize(("pattern", "step"), [("ahead", "awaited"), ("queue", "awaited")])
def test_a_source_that_is_fetched_during_the_step(run_source, pattern, step):
    assert measure(run_source, pattern, 0.02, 0.04, step).report.verdict == "compute-bound"


def test_batches_that_are_futures_get_no_verdict(run_source):
    program = """
        import time
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor()

        def get_batch():
            return pool.submit(time.sleep, 0.02)

        for _ in range(20):
            get_batch().result()
    """
    report = run_source(program, options=("--source", "get_batch")).report
    assert (report.verdict, report.loaders[0].wait_seconds) == ("inconclusive", None)
    assert "future" in report.reason


@despite_noise
def test_a_task_for_each_step(run_source):
    program = """
        import asyncio, time

        async def get_batch():
            await asyncio.sleep(0.03)
            return ["sample"] * 8

        async def step():
            await get_batch()
            time.sleep(0.01)

        async def main():
            for _ in range(20):
                await asyncio.create_task(step())

        asyncio.run(main())
    """
    assert run_source(program, options=("--source", "get_batch")).loader.wait_fraction == approx(0.75, abs=0.07)


@despite_noise
def test_two_tasks_that_only_ever_wake_each_other(run_source):
    program = """
        import asyncio, time

        async def get_batch():
            time.sleep(0.015)
            return ["sample"] * 8

        async def produce(queue):
            for _ in range(60):
                await queue.put(await get_batch())

        async def consume(queue):
            for _ in range(60):
                await queue.get()
                time.sleep(0.005)

        async def main():
            queue = asyncio.Queue(1)
            await asyncio.gather(consume(queue), produce(queue))

        asyncio.run(main())
    """
    loader = run_source(program, options=("--source", "get_batch")).loader
    assert (loader.batches, loader.wait_fraction) == (60, approx(0.75, abs=0.07))


SURROUNDINGS = """
    import asyncio, sys, time

    async def get_batch():
        await asyncio.sleep(0.015)
        return ["sample"] * 8

    def read():
        time.sleep(0.015)
        return ["sample"] * 8

    async def step():
        await asyncio.to_thread(time.sleep, 0.03)

    async def with_logger():
        lines = asyncio.Queue()

        async def log():
            while True:
                await lines.get()

        logging = asyncio.create_task(log())
        for number in range(30):
            await get_batch()
            if number % 10 == 0:
                lines.put_nowait(number)
            await asyncio.sleep(0.005)

    async def with_late_trainer_and_decoding():
        batches = asyncio.Queue(4)

        async def produce():
            while True:
                batch = await get_batch()
                await batches.put(await asyncio.to_thread(tuple, batch))

        producing = asyncio.create_task(produce())
        await asyncio.sleep(0.2)
        for _ in range(30):
            await batches.get()
            await step()

    async def with_one_pool_for_both():
        ahead = asyncio.create_task(asyncio.to_thread(read))
        for _ in range(30):
            await ahead
            ahead = asyncio.create_task(asyncio.to_thread(read))
            await step()

    asyncio.run(globals()[sys.argv[1]]())
"""


@despite_noise
@pytest.mark.parametrize(
    ("program", "waiting"),
    [("with_logger", 0.75), ("with_late_trainer_and_decoding", 0), ("with_one_pool_for_both", 0)],
)
def test_other_tasks_are_not_taken_for_the_trainer(run_source, program, waiting):
    report = run_source(SURROUNDINGS, program, options=("--source", "get_batch", "--source", "read")).report
    assert report.wait_fraction == approx(waiting, abs=0.08)

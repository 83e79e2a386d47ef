"""The program never gets the signal by which its main thread is sampled."""

import pytest
from noise import despite_noise
from pytest import approx
from support import stage_named

from unstall.capture import versions

LOADER = """
import os, signal, socket, time, unstall

def crunch(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(1000))

def load(count, seconds=0.01, in_dataset=lambda: None):
    def batches():
        for _ in range(count):
            crunch(seconds / 2)
            in_dataset()
            crunch(seconds / 2)
            yield [0]
    list(unstall.watch(batches()))
"""

WAKEUP = """
from signal import set_wakeup_fd as by_another_name
reader, writer = socket.socketpair()
reader.setblocking(False), writer.setblocking(False)
listen = lambda: signal.set_wakeup_fd(writer.fileno())
{}
load(10)
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.raise_signal(signal.SIGUSR1)
print(list(reader.recv(4096)) == [signal.SIGUSR1], signal.set_wakeup_fd(-1) == writer.fileno())
"""


@pytest.mark.parametrize(
    "setup",
    [
        "listen()",
        "load(500, 0.0002); listen(); crunch(0.1)",
        "load(2, 0.1, in_dataset=listen)",
        "load(2, 0.1, in_dataset=lambda: by_another_name(writer.fileno()))",
        "held = [signal.set_wakeup_fd]; load(5); held[0](writer.fileno())",
    ],
    ids=["at first", "in a step", "in the dataset", "by another name", "by a reference from before"],
)
def test_a_wakeup_descriptor_gets_only_the_program_s_signals(run_source, setup):
    assert run_source(LOADER + WAKEUP.format(setup)).stdout == "True True\n"


ASYNCIO = """
import asyncio, {0}
async def main():
    load(5)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    load(150, 0.025)  # enough ticks to fill the descriptor's buffer
    os.kill(os.getpid(), signal.SIGTERM)
    await asyncio.wait_for(stop.wait(), 10)
    print("saved")
{0}.run(main())
"""
TRIO = """
import trio
async def main():
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        load(20)
        os.kill(os.getpid(), signal.SIGTERM)
        await anext(signals)
    print("saved")
load(5)
trio.run(main)
"""


@pytest.mark.parametrize("library", ["asyncio", "uvloop", "trio"])
def test_an_event_loop_gets_its_sigterm(run_source, library):
    pytest.importorskip(library)
    outcome = run_source(LOADER + (TRIO if library == "trio" else ASYNCIO.format(library)))
    assert outcome.stdout == "saved\n" and "Exception" not in outcome.stderr


@pytest.mark.parametrize("when", ["load(500, 0.0002); take(); crunch(0.1)", "load(1, 0.2, in_dataset=take)"])
def test_a_handler_that_is_set_later_gets_no_tick(run_source, when):
    program = f"""
seen, calls = [], []
def take():
    seen.append(signal.getsignal(signal.SIGURG))
    seen.append(signal.signal(signal.SIGURG, lambda *_: calls.append(1)))
{when}
load(10)
signal.raise_signal(signal.SIGURG)
print(seen == [signal.SIG_DFL] * 2, len(calls))
"""
    assert run_source(LOADER + program).stdout == "True 1\n"


@pytest.mark.parametrize(
    ("take", "ticks"),
    [
        ("signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())", "len(signal.sigpending())"),
        ("faulthandler.register(signal.SIGURG, open('dump', 'w'))", "os.path.getsize('dump')"),
    ],
    ids=["blocked", "native handler"],
)
def test_no_tick_comes_once_the_signal_is_taken_in_another_way(run_source, take, ticks):
    assert run_source(f"{LOADER}import faulthandler\nload(5)\n{take}\nload(20)\nprint({ticks})").printed == 0


@pytest.mark.alone
@pytest.mark.skipif(not versions.is_known_interpreter(), reason="there are no stages here")
@despite_noise
def test_shares_are_right_without_the_signal(run_source):
    outcome = run_source("""
        import asyncio, collections, json, signal, time, unstall
        spent = collections.Counter()

        def decode():
            for number in range(200_000):
                number % 7

        def read():
            time.sleep(0.005)

        def batches():
            while spent.total() < 3:
                for stage in (decode, read):
                    start = time.perf_counter()
                    stage()
                    spent[stage.__name__] += time.perf_counter() - start
                yield [0]

        async def main():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
            list(unstall.watch(batches()))

        asyncio.run(main())
        print(json.dumps({name: seconds / spent.total() for name, seconds in spent.items()}))
    """)
    shares = {name: stage_named(outcome.loader, name).share for name in outcome.printed}
    # The watcher's own looks hold the thread up, which moves some points to where it blocks.
    assert shares == approx(outcome.printed, abs=0.12)

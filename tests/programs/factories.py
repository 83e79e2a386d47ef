"""Factories with planted costs and faults. None needs torch, so each process starts quickly."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time

MB = 1 << 20


def read(ms):
    time.sleep(ms / 1e3)


def blur(ms):
    time.sleep(ms / 1e3)


def sleepy(batches=20, size=8, read_ms=6, blur_ms=4, first_ms=0, madvise_interval=7, shuffle=True):
    time.sleep(first_ms / 1e3)
    for _ in range(batches):
        read(read_ms)
        blur(blur_ms)
        yield [0] * size


def quick(batches=12, label=None):
    print("a loader may print")
    return [[os.getpid()] * 4] * batches


def filled(mb):
    return bytearray(b"x") * (mb * MB)


def table(table_mb=100):
    time.sleep(0.2)
    return filled(table_mb)


def over(dataset, index_mb=30):
    assert isinstance(dataset, bytearray)
    time.sleep(0.1)
    index = filled(index_mb)
    return ([len(index)] * 2 for _ in range(10))


def spiky():
    filled(200)  # an earlier and higher mark must not hide the spike
    return Spiky()


class Spiky:
    def __iter__(self):
        for number in range(10):
            if number == 5:
                filled(60)
            yield [0]


def reader(path):
    with open(path, "rb") as file:
        while chunk := file.read(MB):
            yield [len(chunk)]


def hangs(marker=None):
    yield [0]
    if marker:
        with open(marker, "w") as file:
            file.write(str(os.getpid()))
    time.sleep(1000)


def raises():
    raise ValueError("no such shard")


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def crashes():
    yield [0]
    ctypes.string_at(0)


def deadlock():
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)  # keeps the GIL, and no signal ends the wait


def doze():
    ctypes.CDLL(None).sleep(1000)  # any signal ends this


def churn():
    while True:
        dig(30)


def dig(depth):
    return depth and dig(depth - 1)


def fault():
    ctypes.CDLL(None).strlen(None)


def fails(function, where="loop", beside=None):
    yield [0]
    if beside:
        threading.Thread(target=globals()[beside], daemon=True).start()
    if where == "loop":
        return globals()[function]()
    kind = threading.Thread if where == "thread" else multiprocessing.get_context("fork").Process
    helper = kind(target=globals()[function])
    helper.start()
    return helper.join()


def nothing():
    pass


def three(batch):
    return 3


def settle(batch):
    time.sleep(0.01)

"""The program's own generators as nodes, when `--source` names the outermost."""

from graphs import nodes_by_name, outline

GENERATORS = """
    import time

    def read(count):
        yield from range(count)

    def decode(rows):
        for row in rows:
            time.sleep(0.002)
            yield [row] * 3

    def batches(size):
        rows = zip(decode(read(40)), read(40))
        while batch := [row for _, row in zip(range(size), rows)]:
            yield batch

    def echo():
        try:
            while True:
                print((yield))
        finally:
            print("closed")

    print([batch[0] for batch in batches(8)])
    next(listener := echo())
    listener.send("sent")
    listener.close()
"""


def test_source_draws_the_generators_behind_it(run_source):
    outcome = run_source(GENERATORS, options=["--source", "batches"])
    assert outcome.stdout.splitlines() == [str([([row] * 3, row) for row in range(0, 40, 8)]), "sent", "closed"]
    (loader,) = outcome.report.loaders
    assert outline(loader.graph) == "batches(decode(read), read)"
    decode = nodes_by_name(loader)["decode"]
    assert (decode.location, decode.elements, decode.structure) == ("train.py:6", 40, "[int, int, int]")
    assert decode.min_seconds >= 0.002 and loader.graph[0].parameters == "count=40"

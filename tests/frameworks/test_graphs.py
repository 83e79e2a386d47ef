"""Each adapter against its real library, on a program in which one function is known to be slow."""

import functools
from pathlib import Path

import pytest
from graphs import by_label, outline, place, profile_beside_plain, worst
from noise import despite_noise
from pytest import approx
from support import profile

PROGRAMS = Path(__file__).parent / "programs"


def run(tmp_path, program, *arguments):
    """Its loaders, in the order of their lines."""
    report = profile_beside_plain(tmp_path, program, *arguments).report
    assert report.complete
    assert [note for note in report.notes if not note.startswith(("Other programs", "Not checked"))] == []
    for loader in report.loaders:
        assert sum(node.share or 0 for node in loader.graph) == approx(1)
        assert all(n.min_seconds <= n.mean_seconds <= n.max_seconds for n in loader.graph if n.mean_seconds)
    return sorted(report.loaders, key=lambda loader: (int(loader.location.split(":")[1]), loader.num_workers or 0))


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    """The loaders of one of the programs that share a run. Each further attempt of the tests shares another."""
    loaders = functools.cache(lambda attempt: run(tmp_path_factory.mktemp(attempt), PROGRAMS / "graph_with_torch.py"))
    return lambda tmp_path, program: [one for one in loaders(tmp_path.name) if one.location.startswith(program.name)]


@despite_noise
def test_grain(tmp_path):
    program = PROGRAMS / "graph_grain.py"
    threads, loader, processes = run(tmp_path, program, "threads", "loader", "processes")
    assert outline(threads.graph) == "batch(map(to_iter_dataset(map(slice(mix(shuffle(source), source))))))"
    found = by_label(threads)
    behind, after = found["map(slower)"], found["map(slow)"]
    assert (behind.threads, after.threads, behind.elements, after.elements) == (16, None, 96, 96)
    assert behind.total_seconds > 2 * after.total_seconds > 4 * behind.normalised_seconds
    assert worst(threads) is after and after.share > 0.7 and behind.share < 0.1
    assert after.location == place(program, "ahead.map(slow)")
    assert (found["shuffle"].elements, found["mix(weights=(0.75, 0.25))"].elements) == (72, 96)
    batch = found["batch(batch_size=4)"]
    assert (batch.structure, batch.bytes) == ('{"image": uint8[4,8,8]}', 96 * 64)

    assert worst(loader) is by_label(loader)["map(Brighten)"]

    assert outline(processes.graph) == "mp_prefetch(batch(to_iter_dataset(map(source))))"
    slow = worst(processes)
    assert (slow.parameters, slow.processes, slow.threads, slow.elements) == ("slower", 2, 2, 96)
    assert (slow.mean_seconds, slow.normalised_seconds) == approx((0.035, 96 * 0.035 / 4), rel=0.2)
    assert (processes.samples, processes.stages[0].name) == (96, "slow")


@despite_noise
def test_torchdata(tmp_path, with_torch):
    program = PROGRAMS / "graph_torchdata.py"
    threads, processes = with_torch(tmp_path, program)
    for loader, apart in ((threads, (2, None)), (processes, (None, 2))):
        assert outline(loader.graph) == "Prefetcher(Mapper(Batcher(Mapper(ParallelMapper(decode(IterableWrapper))))))"
        slow = worst(loader)
        assert (slow.name, slow.location, slow.elements) == ("decode", place(program, "def decode"), 96)
        assert (slow.threads, slow.processes) == apart
        assert slow.mean_seconds == approx(0.024, rel=0.2)
        assert (loader.samples, loader.graph[-1].structure) == (96, "float32[4,8,8]")


@despite_noise
def test_hugging_face_datasets(tmp_path, with_torch):
    program = PROGRAMS / "graph_datasets.py"
    table, shuffled, in_workers, interleaved = with_torch(tmp_path, program)
    assert (outline(table.graph), table.samples) == ("Dataset", 48)
    for loader, mix in ((shuffled, "concatenate"), (in_workers, "concatenate"), (interleaved, "interleave")):
        found = by_label(loader)
        slow = found["map(tokenise)"]
        assert worst(loader) is slow and slow.location == place(program, ".map(tokenise)")
        assert slow.elements in (48, 49) and slow.structure == '{"n": int, "ids": [6 x int]}'
        assert set(found[mix].inputs) == {slow.id, found["map(quick)"].id}
        assert slow.processes == (2 if loader is in_workers else None)


@despite_noise
def test_compose_and_webdataset(tmp_path, with_torch):
    program = PROGRAMS / "graph_vision.py"
    *composed, shards = with_torch(tmp_path, program)
    for loader, processes in zip(composed, (None, 2), strict=True):
        assert outline(loader.graph) == "DataLoader(default_collate(RandomHorizontalFlip(blur(RandomCrop(Images)))))"
        assert [node.structure for node in loader.graph[:2]] == ["int64[3,16,16]", "int64[3,8,8]"]
        slow = worst(loader)
        assert (slow.name, slow.location, slow.processes) == ("blur", place(program, "def blur"), processes)
        assert slow.elements == 24 and "size=(8, 8)" in loader.graph[1].parameters
    found = by_label(shards)
    assert outline(shards.graph).startswith("batched(to_tuple(DataLoader(default_convert(RoundRobin(map(map(")
    assert [node.name for node in shards.graph].count("DataLoader") == 1
    assert worst(shards) is found["map(blur)"]
    assert [(found[label].elements, found[label].processes) for label in ("map(blur)", "map(quick)")] == [(24, 2)] * 2


@despite_noise
def test_reading_a_lazy_view_of_anndata_in_the_step_is_input_time(tmp_path, with_torch):
    program = PROGRAMS / "graph_anndata.py"
    (loader,) = with_torch(tmp_path, program)
    read = worst(loader)
    assert (read.name, read.location, read.structure) == ("read X", place(program, "batch.X"), "float32[16,50]")
    assert (read.elements, read.bytes, loader.samples) == (20, 320 * 50 * 4, 320)
    assert outline(loader.graph) == "read X(AnnLoader(default_convert(AnnCollection)))"
    assert loader.verdict == "input-bound" and loader.wait_fraction == approx(0.75, abs=0.12)


@despite_noise
def test_generators_that_feed_jax(tmp_path):
    program = PROGRAMS / "graph_jax.py"
    (loader,) = run(tmp_path, program)  # and the generator of random keys is none
    assert outline(loader.graph) == "prefetch(batched(augment(read)))"
    assert [(node.threads, node.elements) for node in loader.graph] == [(1, 320), (1, 320), (1, 40), (None, 40)]
    assert worst(loader).location == place(program, "def augment")
    assert (loader.samples, loader.epoch_count, loader.graph[-1].structure) == (320, 2, '{"x": float32[8,16]}')


@despite_noise
def test_unknown_versions_fall_back_to_waits_and_stacks(tmp_path):
    outcome = profile(tmp_path, PROGRAMS / "graph_unknown.py")
    report = outcome.report
    assert outcome.stdout.split() == ["12"] * 4
    assert [(loader.batches, loader.stages[0].name) for loader in report.loaders] == [(12, "slow")] * 4
    assert all(len(loader.graph) <= 1 and loader.wait_seconds > 0.35 for loader in report.loaders)
    noted = [note.split()[3] for note in report.notes if note.startswith("This unstall knows")]
    assert sorted(noted) == ["datasets", "grain", "torchdata", "webdataset"]


@pytest.mark.parametrize(("read", "verdict"), [("X", "input-bound"), ("layers['raw']", "inconclusive")])
def test_lazy_reads_of_an_unknown_anndata_are_never_taken_for_the_step(run_source, read, verdict):
    report = run_source(f"""
        import time
        from unstall.capture import versions
        versions._KNOWN["anndata"] = ((0, 0), (0, 0))
        import anndata, numpy as np
        from anndata.experimental import AnnCollection, AnnLoader

        def slowly(matrix):
            time.sleep(0.03)
            return matrix

        matrix = np.ones((320, 5), np.float32)
        cells = AnnCollection([anndata.AnnData(matrix, layers=dict(raw=matrix))], convert=slowly)
        for batch in AnnLoader(cells, batch_size=16, use_default_converter=False):
            batch.{read}
            time.sleep(0.01)
    """).report
    assert report.verdict == verdict
    assert any(note.startswith("This unstall knows anndata") for note in report.notes)

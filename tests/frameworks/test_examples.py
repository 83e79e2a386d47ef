"""The examples, and JAX's lazy arrays, with the real libraries."""

import subprocess
import sys

from support import TESTS, serving

import unstall


def run_example(name, *arguments, cwd):
    command = [sys.executable, TESTS.parent / "examples" / name, "--repeat", "1", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return unstall.load(max((cwd / "unstall-runs").iterdir()))


def test_single_cell_on_a_file_that_it_fetches(tmp_path):
    import single_cell

    single_cell.made_up(1500).write_h5ad(tmp_path / "served.h5ad", compression="gzip")
    with serving((tmp_path / "served.h5ad").read_bytes()) as url:
        loaders = run_example("single_cell.py", "--pbmc3k", url, cwd=tmp_path).loaders
    assert [(loader.name, loader.samples) for loader in loaders] == [
        ("in_memory", 1500),
        ("backed", 1500),
        ("chunked", 1500),
    ]
    assert loaders[0].loader_build.kept_memory_bytes > loaders[1].loader_build.kept_memory_bytes + 8e6


def test_four_libraries_deliver_the_same_images(tmp_path):
    loaders = run_example("images.py", "--images", "300", cwd=tmp_path).loaders
    assert {loader.name: loader.samples for loader in loaders} == dict.fromkeys(
        ["torch", "grain", "webdataset", "datasets"], 300
    )


def test_jax_s_queued_work_is_waited_for_and_its_compilation_stands_apart(tmp_path):
    def make():
        import jax

        square = jax.jit(lambda x: jax.numpy.linalg.matrix_power(x, 64))
        for _ in range(12):
            yield {"x": square(jax.numpy.eye(700))}

    (loader,) = unstall.bench(make, repeat=1, folder=tmp_path).loaders
    assert loader.first_batch_seconds > loader.wait_percentiles.p50
    assert "device sync" in [stage.name for stage in loader.stages]

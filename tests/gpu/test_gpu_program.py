"""The program runs on a GPU as it would without unstall."""

import pytest


def test_nothing_waits_for_the_device(profiled):
    source = """
        import torch, unstall
        from planting import Kernels, print_json

        kernels, pinned = Kernels(), torch.ones(8, 4).pin_memory()
        pinned.to("cuda", non_blocking=True)
        torch.cuda.set_sync_debug_mode("error")
        kernels.launch(5)
        for batch in unstall.watch([pinned] * 40):
            batch.to("cuda", non_blocking=True)
            unstall.gpu_memory()
        running = kernels.are_running()
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        list(unstall.watch([pinned] * 2, name="reads the events"))
        print_json(running=running)
    """
    outcome = profiled(source)
    assert outcome.printed == {"running": True}
    assert next(loader for loader in outcome.report.loaders if loader.batches == 40).device is not None


def test_batches_and_random_state_are_unchanged_with_workers(profiled, plain):
    source = """
        import torch
        from planting import Slow, print_json

        if __name__ == "__main__":
            torch.manual_seed(0)
            total = torch.zeros(1024, device="cuda")
            loader = torch.utils.data.DataLoader(Slow(160, 0.002), 8, shuffle=True, num_workers=2, pin_memory=True)
            for _ in range(2):
                for batch in loader:
                    total += batch.cuda(non_blocking=True)[0] * torch.rand(1024, device="cuda")
            print_json(total=total.tolist(), next=[torch.rand(1).item(), torch.rand(1, device="cuda").item()])
    """
    outcome = profiled(source)
    assert outcome.printed == plain(source)
    assert outcome.loader.device.lost_seconds is not None


def test_a_graph_can_be_captured_across_a_batch(profiled):
    source = """
        import torch
        from planting import Slow, print_json

        total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        total += 1
        batches = iter(torch.utils.data.DataLoader(Slow(30, 0.005)))
        for _ in range(5):
            next(batches)
        with torch.cuda.graph(graph):
            next(batches)
            total += 1
        for _ in batches:
            graph.replay()
        print_json(total=total.item())
    """
    outcome = profiled(source)
    assert outcome.printed == {"total": 1 + 24}
    assert outcome.loader.device.lost_seconds is not None


def test_cuda_is_not_started_for_a_program_that_does_not_use_it(profiled):
    source = """
        import torch, unstall
        from planting import Slow, print_json

        list(torch.utils.data.DataLoader(Slow(20, 0.005)))
        print_json(readings=len(unstall.gpu_memory()), started=torch.cuda.is_initialized())
    """
    outcome = profiled(source)
    assert outcome.printed == {"readings": 0, "started": False}
    assert outcome.loader.device is None


def test_no_context_is_made_on_a_gpu_that_the_program_leaves_alone(profiled, plain, gpu_count):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")
    source = """
        import torch
        from planting import Slow, print_json

        total = torch.zeros(1, 1024, device="cuda:1")
        for batch in torch.utils.data.DataLoader(Slow(20, 0.005)):
            total += batch.to("cuda:1")
        print_json(contexts=[torch._C._cuda_hasPrimaryContext(index) for index in range(torch.cuda.device_count())])
    """
    outcome = profiled(source)
    assert outcome.printed == plain(source)
    assert outcome.loader.device.lost_seconds is not None

"""Rates and peak FLOPs, where the host runs ahead of the device."""

import importlib.util
from statistics import mean

import pytest


def test_the_peak_bounds_a_large_product_of_matrices(plain):
    source = """
        import torch, unstall
        from planting import time_on_device, print_json

        matrix = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
        reached = 2 * 8192**3 / time_on_device(lambda: matrix @ matrix, repeats=21)
        peak = unstall.peak_flops(matrix.device, matrix.dtype)
        print_json(name=torch.cuda.get_device_name(), peak=peak, reached=reached)
    """
    printed = plain(source)
    if printed["peak"] is None:
        pytest.skip(f"the table of peaks lacks the {printed['name']}")
    # A card may boost beyond the clock of its data sheet, or be held well below it by its power limit.
    assert 0.25 < printed["reached"] / printed["peak"] < 1.15


def test_throughput_waits_for_nothing_and_gives_the_devices_rate_once_synchronised(plain):
    source = """
        import torch, unstall
        from planting import Kernels, print_json

        kernels, batches = Kernels(), [torch.zeros(8, 4, device="cuda")] * 30
        throughput = unstall.Throughput()
        for batch in throughput.watch(batches):
            kernels.launch(0.03)
            torch.cuda.synchronize()
            throughput.update(batch)
        rate, busy = throughput.compute()["device/samples_per_sec"], kernels.busy()

        kernels.launch(2)
        for batch in throughput.watch(batches):
            throughput.update(batch)
            throughput.compute()
        print_json(rate=rate, busy=busy, running=kernels.are_running())
    """
    printed = plain(source)
    assert printed["rate"] == pytest.approx(8 / mean(printed["busy"]), rel=0.1)
    assert printed["running"]


def test_the_lightning_callback_logs_the_devices_rate_and_not_the_hosts(plain):
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("Lightning is not installed")
    source = """
        import lightning, torch
        from planting import Kernels, Slow, print_json
        from unstall.integrations.lightning import ThroughputMonitor

        kernels = Kernels()

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1024, 1)

            def training_step(self, batch):
                kernels.launch(0.05)
                return self.layer(batch).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        trainer = lightning.Trainer(
            accelerator="cuda", devices=1, max_epochs=1, log_every_n_steps=10, callbacks=[ThroughputMonitor()],
            logger=lightning.pytorch.loggers.CSVLogger("."), enable_checkpointing=False, enable_progress_bar=False,
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(Slow(320, 0), batch_size=8, pin_memory=True))
        print_json(rate=float(trainer.logged_metrics["train/device/samples_per_sec"]), busy=kernels.busy())
    """
    printed = plain(source)
    assert printed["rate"] == pytest.approx(8 / mean(printed["busy"]), rel=0.1)

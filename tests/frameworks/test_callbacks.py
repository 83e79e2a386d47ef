"""The throughput callbacks in real trainers, on a clock that the tests wind, and beside Lightning's own."""

import json
import subprocess
import sys
from types import SimpleNamespace

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import throughput_monitor
from support import TESTS

from unstall.integrations.lightning import ThroughputMonitor
from unstall.integrations.transformers import ThroughputCallback
from unstall.throughput import meter

pytestmark = pytest.mark.filterwarnings("ignore")
CLOCK = SimpleNamespace(now=0.0)
QUIET = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def spend(seconds):
    CLOCK.now += seconds


@pytest.fixture(autouse=True)
def wound_clock(monkeypatch):
    monkeypatch.setattr(meter, "perf_counter", lambda: CLOCK.now)
    monkeypatch.setattr(throughput_monitor, "time", SimpleNamespace(perf_counter=lambda: CLOCK.now))


class Log(lightning.pytorch.loggers.Logger):
    name = version = "log"

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def values(self, key):
        return [row[key] for row in self.rows if key in row]


class PlantedModule(lightning.LightningModule):
    """A step takes 5 ms for each sample, and the optimiser `stepping` seconds."""

    flops_per_batch = 1000

    def __init__(self, stepping=0):
        super().__init__()
        self.weight, self.stepping = torch.nn.Parameter(torch.ones(())), stepping

    def training_step(self, batch, *_):
        spend(0.005 * len(batch))
        return self.weight * 2

    validation_step = test_step = predict_step = training_step

    def on_before_optimizer_step(self, optimizer):
        spend(self.stepping)

    def on_validation_epoch_end(self):
        spend(0.3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loader(sizes, wait=0.0):
    def fetch(size):
        spend(wait)
        return torch.zeros(size, 3)

    return torch.utils.data.DataLoader(sizes, batch_size=None, collate_fn=fetch)


def trainer(*callbacks, **options):
    return lightning.Trainer(
        logger=Log(), callbacks=list(callbacks), max_epochs=1, log_every_n_steps=2, **QUIET, **options
    )


def test_on_constant_batches_it_agrees_with_lightning_s_under_the_same_names():
    arguments = {"batch_size_fn": len, "length_fn": torch.numel, "window_size": 10}
    fit = trainer(
        ThroughputMonitor(**arguments), throughput_monitor.ThroughputMonitor(**arguments), limit_val_batches=0
    )
    fit.fit(PlantedModule(), loader([4] * 20))
    ours, theirs = fit.logger.rows[-2:]
    assert ours.keys() - theirs.keys() == {"train/input_wait_fraction", "train/input_wait_per_batch"}
    assert {key: ours[key] for key in theirs if key != "train/time"} == pytest.approx(
        {key: value for key, value in theirs.items() if key != "train/time"}
    )


def test_varying_batches_accumulation_and_validation():
    monitor = ThroughputMonitor(window_size=6, available_flops=1e5)
    fit = trainer(monitor, accumulate_grad_batches=4, val_check_interval=16)
    fit.fit(PlantedModule(stepping=0.06), loader([2, 8, 12, 2] * 10, wait=0.01), loader([4] * 4))
    step = 24 * 0.005 + 4 * 0.01 + 0.06
    assert fit.logger.values("train/device/samples_per_sec") == pytest.approx([24 / step] * 5)
    assert fit.logger.values("train/device/mfu") == pytest.approx([4000 / step / 1e5] * 5)
    assert fit.logger.values("train/input_wait_fraction") == pytest.approx([0.04 / step] * 5)
    assert fit.logger.values("validate/samples") == [8, 16] * 2 and "start" not in vars(fit.profiler)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_the_other_stages(stage):
    run = trainer(ThroughputMonitor())
    getattr(run, stage)(PlantedModule(), loader([6] * 8, wait=0.03))
    metrics = next(row for row in reversed(run.logger.rows) if f"{stage}/time" in row)
    assert (metrics[f"{stage}/device/samples_per_sec"], metrics[f"{stage}/input_wait_fraction"]) == pytest.approx(
        (100, 0.5)
    )


def test_the_global_rate_sums_ranks_with_unlike_batches(tmp_path):
    done = subprocess.run(
        [sys.executable, TESTS / "frameworks" / "programs" / "two_ranks.py"], cwd=tmp_path, capture_output=True
    )
    metrics = json.loads(done.stdout.splitlines()[-1])
    assert (metrics["train/device/samples_per_sec"], metrics["train/samples_per_sec"]) == (2, 8)


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        spend(0.005)
        return {"input_ids": torch.ones(6, dtype=torch.long), "labels": 0}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        spend(0.06)
        return {"loss": self.weight * 2, "logits": input_ids}


def test_the_transformers_trainer(tmp_path):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(dict(logs))

    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 16, "gradient_accumulation_steps": 2}
    steps = {"max_steps": 6, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3, "save_steps": 4}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, **sizes, **steps
    )
    seen, callbacks = [], [Logger(), ThroughputCallback(flops_per_batch=800, available_flops=1e5)]
    run = transformers.Trainer(
        Model(), arguments, train_dataset=Sentences(), eval_dataset=Sentences(), callbacks=callbacks
    )
    run.train()
    rows = [row for row in seen if "loss" in row]
    assert [(row["samples"], row["lengths"]) for row in rows] == [(16, 96), (32, 192), (48, 288)]
    for key, value in {"device/samples_per_sec": 50, "input_wait_fraction": 0.25, "device/mfu": 0.1}.items():
        assert [row[key] for row in rows] == pytest.approx([value] * 3)
    assert [row["eval_samples"] for row in run.state.log_history if "eval_loss" in row] == [64, 64]
    # accelerate reads one batch ahead, so the last three take three steps of 60 ms and two fetches of 80.
    assert run.predict(Sentences()).metrics["test_device/samples_per_sec"] == pytest.approx(48 / 0.34)
    assert [key for key in run.evaluate() if "device" in key] == [] and "eval_input_wait_fraction" in seen[-1]
    assert not run.model._forward_pre_hooks and "get_batch_samples" not in vars(run)

"""A growing run's status, and its alerts, as pages and lines."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from unstall.analysis.system.ranks import describe_missing_ranks
from unstall.common import units
from unstall.live.status import Alert, HostNow, LoaderNow, Status, Stuck
from unstall.report.document import Block, Heading, Page, Table
from unstall.report.pipeline import node_table

_MAX_LISTED = 8
_MAX_FRAMES = 12
_QUIET_SECONDS = 5


def of_status(status: Status, active: Sequence[Alert], *, rows: int, with_graph: bool = False) -> Page:
    """`rows` is the most that one table may have. The stages are those of the training loader that waits most."""
    page: Page = [Heading("unstall", _headline(status), "bad" if active else "plain")]
    page += [f"ALERT {alert.name}: {alert.message}" for alert in active]
    if status.missing_ranks:
        page.append(f"This covers {describe_missing_ranks(status.missing_ranks, status.world_size)}.")
    page += _usage(status, rows)
    if not status.loaders:
        return page
    page.append(_loaders(status, rows))
    busy = [one for one in status.main if not one.is_idle] or [one for one in status.loaders if not one.is_idle]
    loader = max(busy or status.main, key=lambda one: one.rates.wait_fraction or 0)
    page += _stages(loader, rows)
    return [*page, *node_table(loader.graph, rows)] if with_graph else page


def _headline(status: Status) -> str:
    age = units.duration(status.seconds) if status.seconds is not None else None
    if not status.is_running:
        return f"ended after {age}" if age else "ended"
    quiet = status.quiet_seconds or 0
    words = [
        f"running for {age}" if age else "starting",
        f"no batch for {units.duration(quiet)}"
        if quiet >= _QUIET_SECONDS
        else ""
        if status.loaders
        else "no batch yet",
    ]
    return ", ".join(filter(None, words))


def _usage(status: Status, rows: int) -> Iterator[Block]:
    for host in sorted(status.hosts, key=lambda host: -(host.memory_bytes or 0))[:rows]:
        yield f"{host.name}: " * (len(status.hosts) > 1) + _host(host)
        if gpus := host.gpus[:_MAX_LISTED]:
            yield "; ".join(
                f"GPU {gpu.index} {units.percent(gpu.utilisation)} busy, {units.size(gpu.memory_bytes)} of "
                f"{units.size(gpu.total_bytes)}"
                for gpu in gpus
            )


def _host(host: HostNow) -> str:
    limit = f" of {units.size(host.limit_bytes)}" if host.limit_bytes else ""
    left = f", full in {units.duration(host.seconds_left)}" if host.seconds_left is not None else ""
    cores = f"{host.cores_used:.1f} cores" if host.cores_used is not None else units.NOT_MEASURED
    return f"Memory {units.size(host.memory_bytes)}{limit}{left}. CPU {cores}."


def _loaders(status: Status, rows: int) -> Table:
    has_ranks = bool(status.missing_ranks) or any(one.rank for one in status.loaders)
    waiting = sorted(status.loaders, key=lambda one: (one.role != "train", -(one.rates.wait_fraction or 0)))[:rows]
    cells: list[Sequence[str]] = [
        (
            *(one.name, one.role, str(one.rank) * has_ranks),
            *(units.number(one.totals.batches), *_rates(one), _workers(one)),
        )
        for one in status.loaders
        if any(one is shown for shown in waiting)
    ]
    if hidden := len(status.loaders) - len(cells):
        cells.append((f"{hidden:,} more", *[""] * 7))
    columns = ("loader", "role", "rank", "batches", "samples/s", "wait", "GPU wait", "workers")
    return Table(columns, cells, left=(0, 1, 7), extra=(1, 3, 7))


def _rates(loader: LoaderNow) -> tuple[str, str, str]:
    rates = loader.rates
    if loader.is_idle:
        return "idle", "", ""
    speed = units.number(rates.samples_per_second)
    if rates.samples_per_second is None and rates.batches_per_second is not None:
        speed = f"{units.number(rates.batches_per_second)} batches/s"
    return (
        speed,
        units.percent(rates.wait_fraction),
        units.percent(rates.lost_fraction) * (rates.lost_fraction is not None),
    )


def _workers(loader: LoaderNow) -> str:
    """Such as `4, 70-95% busy, up to 210 MB`."""
    busy = sorted(round(100 * one.busy_fraction) for one in loader.workers if one.busy_fraction is not None)
    memory = max((one.memory_bytes for one in loader.workers if one.memory_bytes), default=None)
    words = [
        str(len(loader.workers) or ""),
        f"{'-'.join(map(str, dict.fromkeys((busy[0], busy[-1]))))}% busy" if busy else "",
        f"up to {units.size(memory)}" if memory else "",
    ]
    return ", ".join(filter(None, words))


def _stages(loader: LoaderNow, rows: int) -> list[Block]:
    cells = [
        (units.percent(one.share), one.name, one.location or "") for one in loader.stages[:rows] if one.share >= 0.01
    ]
    title = f"stage of {loader.name}" + f" on rank {loader.rank}" * bool(loader.rank)
    return [Table(("share", title, "at"), cells, left=(1, 2))] if cells else []


def alert_lines(alert: Alert) -> list[str]:
    """For a log, with the stacks of a stall."""
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(alert.time))
    alike: dict[tuple[str, ...], list[Stuck]] = {}
    for stuck in alert.stuck:
        alike.setdefault(stuck.frames, []).append(stuck)
    lines = [f"unstall: {stamp} {'ALERT' if alert.state == 'fired' else 'cleared'} {alert.name}: {alert.message}"]
    for frames, (first, *others) in list(alike.items())[:_MAX_LISTED]:
        also = f", like {units.count(len(others), 'other')}," if others else ""
        lines.append(f"  Stuck: {first.process} (process {first.pid} on {first.host}){also} at, innermost last:")
        lines += [f"    {frame}" for frame in frames[-_MAX_FRAMES:]]
    return lines

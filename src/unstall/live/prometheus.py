"""Serve the latest reading to Prometheus."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from unstall.common import extras
from unstall.common.errors import UnstallError, UsageError
from unstall.live import metrics
from unstall.live.loop import Outlet
from unstall.live.status import Alert, Status

if TYPE_CHECKING:
    from prometheus_client import Metric

_LOOPBACK = "127.0.0.1"


class Endpoint(Outlet):
    """Listens at `[HOST:]PORT` from now on. Port 0 takes a free one; `url` says which."""

    name = "the Prometheus endpoint"

    def __init__(self, address: str) -> None:
        parts = re.fullmatch(r"(?:\[([^]]+)\]:|([^:\s]*):)?([0-9]{1,5})", address.strip())
        if parts is None or int(parts[3]) > 65535:
            raise UsageError(f"--prometheus {address} is no port. Write it as 9464, or with a host as 0.0.0.0:9464.")
        host = parts[1] or parts[2] or _LOOPBACK
        self._client = extras.need("prometheus_client", "prometheus", "--prometheus")
        self._latest: list[metrics.Metric] = []
        registry = self._client.CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = self._client.start_http_server(int(parts[3]), host, registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UnstallError(f"Cannot listen on {host}, port {parts[3]}: {cause}. Choose another.") from error
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_port}/metrics"

    def show(self, status: Status, active: Sequence[Alert]) -> None:
        """The next scrape gets this."""
        self._latest = list(metrics.of(status, active))

    def collect(self) -> Iterator[Metric]:
        """What prometheus-client calls for a scrape, on a thread of its own."""
        families: dict[str, Metric] = {}
        for one in self._latest:
            if one.name not in families:
                kind = "counter" if one.name.endswith("_total") else "gauge"
                family = f"unstall_{one.name.removesuffix('_total')}"
                families[one.name] = self._client.Metric(family, metrics.MEANINGS[one.name], kind)
            labels = {key: value.encode(errors="replace").decode() for key, value in one.labels.items()}
            families[one.name].add_sample(f"unstall_{one.name}", labels, one.value)
        yield from families.values()

    def close(self) -> None:
        """Stop listening."""
        self._server.shutdown()
        self._server.server_close()

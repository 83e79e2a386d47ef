"""Batches that come too quickly to be given a whole row each as they come."""

from __future__ import annotations

from unstall.capture import session
from unstall.capture.sampler.account import Account
from unstall.runfile.writer import StreamWriter


class Backlog:
    """Three numbers for each unremarkable batch of one epoch. They are stored so, which costs far less."""

    def __init__(self, writer: StreamWriter, account: Account, epoch: int) -> None:
        self.values: list[int] = []
        """Start, end and samples, batch after batch."""
        self.last_row: tuple[int, ...] | None = None
        """Set when the epoch is over: what is to follow the batches. A finaliser sets it, and must not drain."""
        self._writer = writer
        self._account = account
        self._epoch = epoch

    @session.guarded
    def drain(self) -> None:
        """Hand the batches to the writer, behind the rows that it has already. Any thread may call this."""
        with self._writer.packing:
            taken = self.values[:]
            del self.values[: len(taken)]
            self._account.unmetered += sum(taken[1::3]) - sum(taken[0::3])
            self._writer.add_quick(self._account.source, self._epoch, taken)

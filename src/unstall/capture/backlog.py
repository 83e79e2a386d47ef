"""Batches that come too quickly to be given a whole row each as they come."""

from __future__ import annotations

from itertools import repeat

from unstall.capture import session
from unstall.capture.stages.account import Account
from unstall.model.codes import UNKNOWN, Call
from unstall.runfile import layout
from unstall.runfile.writer import StreamWriter


class Backlog:
    """Three numbers for each unremarkable batch of one epoch. Making them into rows in bulk costs far less."""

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
            self._writer.pack(layout.CALLS)
            taken = self.values[:]
            del self.values[: len(taken)]
            starts, ends, samples = taken[0::3], taken[1::3], taken[2::3]
            self._account.unmetered += sum(ends) - sum(starts)
            same = map(repeat, (self._account.source, self._epoch, Call.BATCH, 0))
            self._writer.add_columns(layout.CALLS, starts, ends, *same, samples, repeat(UNKNOWN), repeat(UNKNOWN))

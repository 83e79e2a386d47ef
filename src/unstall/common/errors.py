"""Failures that unstall expects. Each message gives the cause, the place and the next step."""

from unstall.common.masking.words import mask_urls


class UnstallError(Exception):
    """Something that unstall was asked to do cannot be done; the message says why and what to try."""

    def __str__(self) -> str:
        return mask_urls(super().__str__())


class UsageError(UnstallError):
    """The request itself is wrong, such as a script that does not exist."""


class RunFileError(UnstallError):
    """A run folder cannot be written or read."""

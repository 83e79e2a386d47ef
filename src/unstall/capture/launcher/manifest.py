"""Describe the command and the machine. No environment value goes in, and the user's own text is masked."""

from __future__ import annotations

import platform
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from unstall.capture.launcher import limits
from unstall.common.masking.text import mask_command, mask_tags, mask_title
from unstall.common.version import VERSION
from unstall.runfile import layout
from unstall.runfile.run import Manifest

_MAX_ARGUMENTS, _MAX_ARGUMENT_LENGTH = 500, 1000


def describe(
    command: Sequence[str],
    sources: Sequence[str] = (),
    scenario: str | None = None,
    tags: Mapping[str, str] | None = None,
    io: bool = False,
) -> Manifest:
    """The manifest for a run of `command` that starts now."""
    quota = limits.cpu_quota()
    model = re.search(r"^model name\s*: (.+)$", limits.read(Path("/proc/cpuinfo")), re.MULTILINE)
    return Manifest(
        format=layout.FORMAT_NAME,
        version=layout.FORMAT_VERSION,
        unstall=VERSION,
        created=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        command=tuple(word[:_MAX_ARGUMENT_LENGTH] for word in mask_command(command[:_MAX_ARGUMENTS])),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=model[1] if model else None,
        cores=len(limits.cores()) or None,
        cpu_limit=quota[0] if quota else None,
        memory_limit_bytes=limits.memory_bytes(),
        git_commit=_git_commit(),
        sources=tuple(sources),
        scenario=scenario and mask_title(scenario),
        tags=mask_tags(tags or {}),
        io=io,
    )


def _git_commit() -> str | None:
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace").strip() if done.returncode == 0 else None

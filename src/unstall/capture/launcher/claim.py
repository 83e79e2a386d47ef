"""Find the folder for a new recording, and hold it while the recording lasts. Every command that records starts here.

Outside a scheduled job, a folder that is not free is an error. In a job nobody is there to try again, so the run goes
to another folder.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from unstall.capture.launcher import jobs, liveness
from unstall.capture.launcher.jobs import JobMember
from unstall.common.errors import RunFileError, UsageError
from unstall.runfile import layout, ownership
from unstall.runfile.folder import (
    DEFAULT_PARENT,
    create_dated_folder,
    lock_folder,
    renew_lock,
    unwritable_folder_error,
    write_manifest,
)
from unstall.runfile.run import Manifest

_folders_used_by_this_process: set[Path] = set()
"""A second recording by one process is a new run, and must not be taken for a restart of the job."""


@dataclass
class FolderClaim:
    """A run folder that has its manifest, and that `--force` will not clear while the claim lasts."""

    folder: Path
    """The absolute path."""
    task: str = ""
    """In a job, the `JobTask` for the system stream, as JSON."""
    succeeded: bool = True
    """The holder clears this if the program failed without raising an exception in this process."""


@dataclass(frozen=True)
class _Request:
    manifest: Manifest
    folder: Path | None
    """The folder that the user chose, if any."""
    force: bool
    force_name: str
    list_results: Callable[[Path], list[Path]]
    member: JobMember | None
    may_restart: bool = True
    """False if it cannot be told which of the job's runs a restart would continue."""
    refusals: list[str] = field(default_factory=list)
    """The reasons why earlier folders would not do, for the user."""


@contextlib.contextmanager
def claim_folder(
    folder: Path | None,
    manifest: Manifest,
    *,
    force: bool,
    force_name: str = "--force",
    shared: bool = False,
    results: Callable[[Path], list[Path]] = lambda _: [],
) -> Iterator[FolderClaim]:
    """Start a run in `folder`, or in a new one under ./unstall-runs. Raise UnstallError if there is no place for it.

    With `shared`, the tasks and restarts of one job get the same run. `results` lists the command's further files in a
    folder, which are replaced with its run, and raises UsageError if a file of the user's is in their way.
    """
    job = jobs.current_job(launchers=shared)
    member = JobMember(job, manifest.command, shares_run=shared) if job else None
    request = _Request(manifest, folder, force, force_name, results, member)
    marker = _enter_in_job(request, member) if member else _enter_outside_job(request)
    task = json.dumps(asdict(member.task)) if member and shared else ""
    claim, pid = FolderClaim(marker.parent.absolute(), task), os.getpid()
    _folders_used_by_this_process.add(claim.folder)
    try:
        yield claim
        if member and claim.succeeded and pid == os.getpid():
            member.mark_finished(claim.folder)
    finally:
        if pid == os.getpid():  # a forked child may leave the block too
            with contextlib.suppress(OSError):
                (claim.folder / marker.name).unlink(missing_ok=True)
                if not os.path.lexists(claim.folder / layout.MANIFEST):  # a program may empty its output folder
                    write_manifest(claim.folder, manifest)


def print_notice(text: str) -> None:
    """Write one line on stderr. Do nothing if that is closed or broken."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"unstall: {text}\n")
            sys.stderr.flush()


def _enter_outside_job(request: _Request) -> Path:
    """Enter the requested folder or a new one, and return the open marker in it."""
    folder = request.folder
    try:
        folder = folder or create_dated_folder()
        return _enter(folder, request, may_replace=request.force)
    except OSError as error:
        raise unwritable_folder_error(folder or Path(DEFAULT_PARENT), error) from error


def _enter_in_job(request: _Request, member: JobMember) -> Path:
    """Enter the requested folder, one beside it, one under ./unstall-runs or a temporary one. Return the marker."""
    label, requested = member.job.label, request.folder
    default = Path(DEFAULT_PARENT, label if label == "job" else f"job-{label}")
    for fallback in [*_fallbacks_beside(requested, label), default, None]:
        try:
            fallback = fallback or Path(tempfile.mkdtemp(prefix="unstall-"), default.name)
            marker = _enter_first_free(fallback, request, member)
        except OSError:
            continue
        if marker.parent != requested and (requested or request.refusals):
            cause = request.refusals[0] if request.refusals else f"{requested} was not free when the job began"
            print_notice(f"{cause}, so this job records into {marker.parent}.")
        return marker
    raise RunFileError(f"No folder can take the run: {request.refusals[0]}.")


def _fallbacks_beside(folder: Path | None, label: str) -> list[Path]:
    """Return the path `FOLDER-LABEL`, or nothing if no run belongs beside the folder, as beside /dev/null."""
    if folder is None or (os.path.exists(folder) and not os.path.isdir(folder) and not os.path.isfile(folder)):
        return []
    named = Path(os.path.realpath(folder)) if folder.name in ("", "..") else folder
    return [named.with_name(f"{named.name}-{label}")] if named.name else []


def _enter_first_free(fallback: Path, request: _Request, member: JobMember) -> Path:
    """Try the job's own run, the requested folder, and then `fallback`, `fallback-2` and so on. Return the marker.

    Raise OSError if the fallback folders cannot be written.
    """
    requested = [request.folder] if request.folder else []
    existing = list(dict.fromkeys(requested + _list_numbered_folders(fallback)))
    if member.has_hidden_values and sum(map(member.ran_command_in, existing)) > 1:
        request = replace(request, may_restart=False)
    # A job continues where it began, even if the folder that it asked for has become free since.
    own = sorted((folder for folder in existing if _joins_run(folder, request)), key=member.ran_command_in)[-1:]
    numbered = (Path(f"{fallback}-{number}") for number in itertools.count(2))
    candidates = itertools.chain(own, requested, [fallback], numbered)
    while True:
        folder = next(candidates)
        try:
            return _enter(folder, request, may_replace=request.force and folder == request.folder)
        except UsageError as error:
            if folder == request.folder:
                cause, _, _advice = str(error).rpartition(". ")
                request.refusals.append(cause)
        except OSError as error:
            request.refusals.append(f"{folder} cannot be written ({error.strerror})")
            if folder not in own + requested:
                raise


def _list_numbered_folders(base: Path) -> list[Path]:
    """Return those of `base`, `base-2` and so on that exist, in order."""
    try:
        names = os.listdir(base.parent)
    except OSError:
        return []
    pattern = re.compile(re.escape(base.name) + "(-[0-9]+)?")
    return [base.parent / name for name in sorted(filter(pattern.fullmatch, names), key=lambda name: (len(name), name))]


def _enter(folder: Path, request: _Request, *, may_replace: bool) -> Path:
    """Join the folder's run or start one, and return the marker which says that it is being recorded."""
    member = request.member
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{folder} is a file, and a run needs a folder. Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    # The many tasks of a large job need not queue for the lock once the first has started the run.
    is_expected = member is not None and member.continues_run_in(folder) and _joins_run(folder, request)
    with contextlib.nullcontext() if is_expected else lock_folder(folder):
        if not (is_expected or _joins_run(folder, request) or _is_unnumbered_task(folder, request)):
            _clear_folder(folder, request, may_replace=may_replace)
            write_manifest(folder, request.manifest)
        if member is not None:
            member.mark_entered(folder)
        return liveness.create_open_marker(folder)


def _joins_run(folder: Path, request: _Request) -> bool:
    """Return whether the folder holds a run of this job to which this task adds its streams."""
    member = request.member
    if member is None or not member.shares_run or not ownership.find_manifest(folder):
        return False
    if not request.may_restart:
        return member.has_peers_in(folder)
    if member.continues_run_in(folder):
        return True
    allow_retry = request.folder is not None and not request.force
    return not _was_used_here(folder) and member.repeats_run_in(folder, allow_retry=allow_retry)


def _is_unnumbered_task(folder: Path, request: _Request) -> bool:
    """Return whether the job is running this command there right now, so that this is another of its tasks."""
    member = request.member
    if member is None or not member.shares_run or not request.may_restart or _was_used_here(folder):
        return False
    return member.repeats_run_in(folder, allow_retry=True) and liveness.find_active_recorder(folder) is not None


def _was_used_here(folder: Path) -> bool:
    return folder.absolute() in _folders_used_by_this_process


def _clear_folder(folder: Path, request: _Request, *, may_replace: bool) -> None:
    """Delete the folder's old run and nothing else. Raise UsageError, before deleting anything, if it must stay."""
    files = ownership.list_run_files(folder)
    if files and (recorder := liveness.find_active_recorder(folder)):
        raise UsageError(f"{folder} is still being recorded by {recorder}. Wait for its end, or choose another folder.")
    files = [*request.list_results(folder), *files]
    if request.manifest.kind == "benchmark":
        trial_manifests = filter(None, map(ownership.find_manifest, ownership.list_trial_folders(folder)))
        for path in {folder / layout.FINISHED, *trial_manifests}.difference(files):
            if os.path.lexists(path):
                raise ownership.foreign_file_error(path)
    if not all(map(ownership.is_blank, files)):
        if request.member and request.member.would_replace_own_job(folder):
            raise UsageError(f"{folder} holds the run of another part of this job. Choose another folder.")
        if not may_replace:
            raise UsageError(
                f"{folder} already holds a run. Choose another folder, or replace it with {request.force_name}."
            )
    for path in [*jobs.list_job_markers(folder), *liveness.list_open_markers(folder), *files]:
        renew_lock(folder)
        path.unlink(missing_ok=True)
        if path.parent != folder:
            with contextlib.suppress(OSError):  # a trial's folder has more files, or the user keeps something there
                path.parent.rmdir()

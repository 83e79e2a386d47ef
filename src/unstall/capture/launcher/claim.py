"""Find the folder for a new recording, and hold it for as long as that goes on. Every command that records starts here.

Outside a job, a folder that cannot be had is an error. In a job it is not, since nobody is there to try again.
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
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from unstall.capture.launcher import jobs, liveness, membership
from unstall.capture.launcher.membership import Member
from unstall.common.errors import RunFileError, UsageError
from unstall.runfile import folder as folders
from unstall.runfile import layout, ownership
from unstall.runfile.folder import create_dated_folder, lock_folder, renew_lock, unwritable_folder_error
from unstall.runfile.ownership import find_manifest, foreign_file_error, list_run_files, list_trial_folders
from unstall.runfile.run import Manifest

_used_here: set[Path] = set()
"""The folders that this process has recorded into. Its second recording is no restart."""


@dataclass
class Claim:
    """A folder that has its manifest, and that `--force` will not clear."""

    folder: Path
    """Absolute."""
    task: str = ""
    """In a job, its `Task` as JSON, for the system stream."""
    succeeded: bool = True
    """For the holder to clear if the program has failed without raising an exception here."""


@dataclass(frozen=True)
class _Request:
    manifest: Manifest
    force: bool
    force_name: str
    results: Callable[[Path], list[Path]]
    member: Member | None
    is_named: bool
    """Whether the user chose the folder."""
    may_restart: bool = True
    """False if it cannot be told which of the job's runs a restart would go on with."""


@contextlib.contextmanager
def claimed(
    folder: Path | None,
    manifest: Manifest,
    *,
    force: bool,
    force_name: str = "--force",
    shared: bool = False,
    results: Callable[[Path], list[Path]] = lambda _: [],
) -> Iterator[Claim]:
    """Start a run in `folder`, or in a new one under ./unstall-runs. Raises UnstallError if there is no place for it.

    If it is `shared`, the tasks and restarts of one job get the same run. `results` lists a command's further files
    in a folder, which go with the run there, and raises UsageError if a file of the user's is in their way.
    """
    job = jobs.current(launchers=shared)
    member = Member(job, manifest.command, shares=shared) if job else None
    request = _Request(manifest, force, force_name, results, member, is_named=folder is not None)
    place, marker = _enter_in_job(folder, request, member) if member else _enter_alone(folder, request)
    task = json.dumps(asdict(member.task)) if member and shared else ""
    claim, pid = Claim(place.absolute(), task), os.getpid()
    _used_here.add(claim.folder)
    try:
        yield claim
        if member and claim.succeeded and pid == os.getpid():
            member.finish(claim.folder)
    finally:
        if pid == os.getpid():  # a forked child may leave the block too
            with contextlib.suppress(OSError):
                (claim.folder / marker).unlink(missing_ok=True)
                if not os.path.lexists(claim.folder / layout.MANIFEST):  # a program may empty its output folder
                    folders.write_manifest(claim.folder, manifest)


def say(text: str) -> None:
    """Write a line on stderr, if there is one."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"unstall: {text}\n")
            sys.stderr.flush()


def _enter_alone(folder: Path | None, request: _Request) -> tuple[Path, str]:
    try:
        folder = folder or create_dated_folder()
        return folder, _enter(folder, request, may_replace=request.force)
    except OSError as error:
        raise unwritable_folder_error(folder or Path(folders.DEFAULT_PARENT), error) from error


def _enter_in_job(folder: Path | None, request: _Request, member: Member) -> tuple[Path, str]:
    """The folder that was asked for or one beside it; else one under ./unstall-runs; else a temporary one."""
    label = member.job.label
    default = Path(folders.DEFAULT_PARENT, label if label == "job" else f"job-{label}")
    refusals: list[str] = []
    for stem in [*_stems_beside(folder, label), default, None]:
        try:
            stem = stem or Path(tempfile.mkdtemp(prefix="unstall-"), default.name)
            place, marker = _enter_first_free(folder, stem, request, member, refusals)
        except OSError:
            continue
        if place != folder and (folder or refusals):
            cause = refusals[0] if refusals else f"{folder} was not free when the job began"
            say(f"{cause}, so this job records into {place}.")
        return place, marker
    raise RunFileError(f"No folder can take the run: {refusals[0]}.")


def _stems_beside(folder: Path | None, label: str) -> list[Path]:
    if folder is None or (os.path.exists(folder) and not os.path.isdir(folder) and not os.path.isfile(folder)):
        return []  # nothing belongs beside a device, such as /dev/null
    named = Path(os.path.realpath(folder)) if folder.name in ("", "..") else folder
    return [named.with_name(f"{named.name}-{label}")] if named.name else []


def _enter_first_free(
    asked: Path | None, stem: Path, request: _Request, member: Member, refusals: list[str]
) -> tuple[Path, str]:
    """Try the job's own run, `asked`, and then `stem`, `stem-2` and so on. Raises OSError if those cannot be made.

    `refusals` gains what the user should be told of the folders that would not do.
    """
    first = [asked] if asked else []
    known = list(dict.fromkeys(first + _numbered(stem)))
    if member.hides_values and sum(map(member.has_run_in, known)) > 1:
        request = replace(request, may_restart=False)
    # A job goes on where it began, even if the folder that it asked for has become free since.
    own = sorted((place for place in known if _joins(place, request)), key=member.has_run_in)[-1:]
    places = itertools.chain(own, first, [stem], (Path(f"{stem}-{number}") for number in itertools.count(2)))
    while True:
        place = next(places)
        try:
            return place, _enter(place, request, may_replace=request.force and place == asked)
        except UsageError as error:
            refusals += [str(error).rpartition(". ")[0]] if place == asked else []  # without its advice
        except OSError as error:
            refusals.append(f"{place} cannot be written ({error.strerror})")
            if place not in own + first:
                raise


def _numbered(stem: Path) -> list[Path]:
    """Those of `stem`, `stem-2` and so on that exist, in order."""
    try:
        names = os.listdir(stem.parent)
    except OSError:
        return []
    pattern = re.compile(re.escape(stem.name) + "(-[0-9]+)?")
    return [stem.parent / name for name in sorted(filter(pattern.fullmatch, names), key=lambda name: (len(name), name))]


def _joins(folder: Path, request: _Request) -> bool:
    member = request.member
    if member is None or not member.shares or not find_manifest(folder):
        return False
    if not request.may_restart:
        return member.is_in_step(folder)
    if member.continues(folder):
        return True
    retries = request.is_named and not request.force
    return folder.absolute() not in _used_here and member.resumes(folder, retries=retries)


def _enter(folder: Path, request: _Request, *, may_replace: bool) -> str:
    """Join the folder's run, or start one. Returns the name of the marker that says that it is being recorded."""
    member = request.member
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{folder} is a file, and a run needs a folder. Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    # The many tasks of a large job need not queue for a lock once the first has started the run.
    is_expected = member is not None and member.continues(folder) and _joins(folder, request)
    with contextlib.nullcontext() if is_expected else lock_folder(folder):
        if not (is_expected or _joins(folder, request) or _is_twin(folder, request)):
            _make_room(folder, request, may_replace)
            folders.write_manifest(folder, request.manifest)
        if member is not None:
            member.enter(folder)
        return liveness.mark(folder).name


def _is_twin(folder: Path, request: _Request) -> bool:
    """Whether the job runs the same command there right now: so this is another task, though no variable says so."""
    member = request.member
    if member is None or not member.shares or not request.may_restart or folder.absolute() in _used_here:
        return False
    return member.resumes(folder, retries=True) and liveness.recorder_of(folder) is not None


def _make_room(folder: Path, request: _Request, may_replace: bool) -> None:
    member, files = request.member, list_run_files(folder)
    if files and (recorder := liveness.recorder_of(folder)):
        raise UsageError(f"{folder} is still being recorded by {recorder}. Wait for its end, or choose another folder.")
    files = [*request.results(folder), *files]
    if request.manifest.kind == "benchmark":
        trials = filter(None, map(find_manifest, list_trial_folders(folder)))
        for path in {folder / layout.FINISHED, *trials}.difference(files):
            if os.path.lexists(path):
                raise foreign_file_error(path)
    if not all(map(ownership.is_blank, files)):
        if member and (member.is_in_array_with(folder) or member.is_in_restart(folder) or member.is_in_step(folder)):
            raise UsageError(f"{folder} holds the run of another part of this job. Choose another folder.")
        if not may_replace:
            raise UsageError(
                f"{folder} already holds a run. Choose another folder, or replace it with {request.force_name}."
            )
    for path in [*membership.markers(folder), *liveness.markers(folder), *files]:
        renew_lock(folder)
        path.unlink(missing_ok=True)
        if path.parent != folder:
            with contextlib.suppress(OSError):  # a trial's folder has more files, or the user keeps something there
                path.parent.rmdir()

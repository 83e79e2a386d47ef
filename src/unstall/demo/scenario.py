"""Make the demo's photos, and run its script under capture."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from unstall.capture.launcher.claim import claim_folder
from unstall.capture.launcher.launch import run_program
from unstall.capture.launcher.manifest import build_manifest
from unstall.common.errors import RunFileError, UnstallError, UsageError
from unstall.runfile.folder import create_dated_folder, write_atomically

FIX = """The script blurs each photo at full size, and then keeps 64 by 64 pixels of it. The fix:

  - photo = shrink(blur(photo))
  + photo = blur(shrink(photo))

That leaves blur() a hundredth of its pixels, which is as good as removing it."""

_PHOTOS, _SIZE = 256, (640, 480)
_SCRIPT = "train.py"


@dataclass(frozen=True)
class Demo:
    """A demo that is ready to run."""

    folder: Path
    photos: Path
    force: bool
    progress: Callable[[str], None]

    def run(self, *, fixed: bool) -> Path:
        """Train once, and return the run's folder."""
        name, flags = ("fixed", ["--fixed"]) if fixed else ("slow", [])
        self.progress(f"Training with the {name} pipeline:")
        described = build_manifest(["python", _SCRIPT, "photos", *flags])
        command = [sys.executable, str(self.folder / _SCRIPT), str(self.photos), *flags]
        with claim_folder(self.folder / name, described, force=self.force) as held:
            if status := run_program(command, held.folder, stdout=sys.stderr.fileno()):
                raise UnstallError(f"The demo's script stopped with status {status}; what it printed is above.")
        return held.folder


@contextlib.contextmanager
def prepare_demo(folder: Path | None, *, force: bool, progress: Callable[[str], None]) -> Iterator[Demo]:
    """Put the script in `folder`, where the user can read the lines that the report names, and make the photos."""
    if missing := [name for name, module in (("torch", "torch"), ("Pillow", "PIL")) if find_spec(module) is None]:
        raise UnstallError(
            f"The demo needs {' and '.join(missing)}. Install unstall with its demo extra, as in "
            f"`pip install 'unstall[demo]'`, or run: pip install {' '.join(missing)}"
        )
    script = Path(__file__).with_name(_SCRIPT).read_bytes()
    try:
        folder = folder or create_dated_folder("demo-")
        folder.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(folder / _SCRIPT):
            write_atomically(folder / _SCRIPT, script)
        elif (folder / _SCRIPT).read_bytes() != script:
            raise UsageError(f"{folder} already holds another {_SCRIPT}. Choose another folder.")
    except OSError as error:
        raise RunFileError(
            f"Cannot write to {error.filename}: {error.strerror}. Choose another folder with -o."
        ) from error
    with tempfile.TemporaryDirectory(prefix="unstall-demo-") as photos:
        progress(f"Making {_PHOTOS} JPEG photos.")
        _make_photos(Path(photos))
        yield Demo(folder, Path(photos), force, progress)


def _make_photos(folder: Path) -> None:
    """Write photos of a red, green or blue disc on a mottled ground. A name starts with the colour's number."""
    from PIL import Image, ImageDraw

    random = np.random.default_rng(0)
    for number in range(_PHOTOS):
        photo = Image.fromarray(random.integers(60, 170, (30, 40, 3), np.uint8)).resize(
            _SIZE, Image.Resampling.BILINEAR
        )
        left, top = random.integers(0, (_SIZE[0] - 160, _SIZE[1] - 160)).tolist()
        colour = tuple(230 if channel == number % 3 else 30 for channel in range(3))
        ImageDraw.Draw(photo).ellipse((left, top, left + 160, top + 160), fill=colour)
        photo.save(folder / f"{number % 3}-{number:04}.jpg", quality=85)

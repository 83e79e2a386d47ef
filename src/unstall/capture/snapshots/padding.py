"""Measure the padding in a batch of sequences from its values, whatever its columns are called."""

from __future__ import annotations

from typing import Any

_MAX_COLUMNS = 4
_MAX_SAMPLES = 64
_MIN_WIDTH, _MAX_WIDTH = 8, 1024
_DWARFED = 16
_CLEAN_ROWS = 0.9


def measure(columns: list[Any]) -> tuple[int, int] | None:
    """The slots in the batch, and how many of them hold tokens; None if it holds nothing like token ids or padding."""
    unpadded = None
    arrays = sorted((column for column in columns if hasattr(column, "ndim")), key=lambda array: -array.size)
    for column in [array for array in arrays if array.ndim in (2, 3) and array.dtype.kind in "biuf"][:_MAX_COLUMNS]:
        for grid in _grids(column):
            slots = grid.size
            if arrays[0].size > _DWARFED * column.size and (arrays[0].ndim > 3 or grid.shape[1] not in arrays[0].shape):
                continue  # padded labels beside images or sound are little of the step's work
            if (share := _padded_share(grid[:_MAX_SAMPLES, :: -(-grid.shape[1] // _MAX_WIDTH)])) is not None:
                return slots, round(slots * (1 - share))
            if unpadded is None and column.ndim == 2 and column.dtype.kind != "f":
                unpadded = slots, slots
    return unpadded


def _grids(column: Any) -> list[Any]:
    """The ways in which the column may be samples by time."""
    if column.ndim == 2:
        grids = [column]
    else:  # frames of features, before or after them; an integer array of this shape is a mask or an image
        middle = column.shape[1] // 2, column.shape[2] // 2
        grids = [column[:, :, middle[1]], column[:, middle[0]]] if column.dtype.kind == "f" else []
    return [grid for grid in grids if grid.shape[1] >= _MIN_WIDTH and len(grid) > 1]


def _padded_share(grid: Any) -> float | None:
    """Padding is one value that fills one end of the rows, to different lengths, and stands nowhere else."""
    for side in (grid, grid[:, ::-1]):
        ends = side[:, -1].tolist()
        value = 0 if side.dtype.kind == "f" else max(set(ends), key=ends.count)
        if value not in ends or (side[:, -2].tolist().count(value) < min(ends.count(value), 2)):
            continue
        filled = side == value
        runs = filled[:, ::-1].argmin(axis=1)  # 0 for a row that is all filling, which then is not clean
        clean = runs == filled.sum(axis=1)
        if clean.mean() >= _CLEAN_ROWS and runs.max() > runs.min():
            return float(runs.mean()) / int(side.shape[1])
    return None

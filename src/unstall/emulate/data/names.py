"""The names of a dataset's files, relative to its folder."""

from __future__ import annotations

from unstall.emulate.config.workload import Dataset, Split
from unstall.emulate.data import sizes

SPLITS: tuple[Split, ...] = ("train", "valid")
CSV_ENDINGS = {"none": "", "gzip": ".gz", "bz2": ".bz2", "zip": ".zip", "xz": ".xz"}
INDEX_ENDINGS = (".off.idx", ".sz.idx")


class Series:
    """One file for each number of a split: the data files, or one kind of their indexes."""

    def __init__(self, dataset: Dataset, split: Split, *, index: str = "") -> None:
        apart = index == ".idx"  # TFRecord's are in a flat folder of their own
        self.count = dataset.files(split)
        self.top = f"index/{split}" if apart else split
        self.subfolders = 0 if apart or dataset.subfolders(split) < 2 else dataset.subfolders(split)
        packed = CSV_ENDINGS[sizes.compression(dataset)] if dataset.format == "csv" else ""
        self.head, self.tail = dataset.file_prefix + "_", f"_of_{self.count}.{dataset.format}{packed}{index}"
        self.digits, self._sub_digits = len(str(self.count)), len(str(self.subfolders))

    def _folder(self, number: int) -> str:
        return f"{self.top}/{str(number % self.subfolders).zfill(self._sub_digits)}" if self.subfolders else self.top

    def path(self, number: int) -> str:
        """Below the data folder."""
        return f"{self._folder(number)}/{self.head}{str(number).zfill(self.digits)}{self.tail}"

    def folders(self) -> list[str]:
        """Those that hold the files."""
        return [self._folder(sub) for sub in range(self.subfolders or 1)]

    def number(self, folder: str, name: str) -> int | None:
        """None unless this is exactly one of the series."""
        digits = name[len(self.head) : len(self.head) + self.digits]
        if not digits.isdecimal() or (number := int(digits)) >= self.count:
            return None
        return number if self.path(number) == f"{folder}/{name}" else None


def series_of(dataset: Dataset, split: Split) -> list[Series]:
    """The data files, then their indexes."""
    indexes = INDEX_ENDINGS if dataset.format in sizes.INDEXED else (".idx",) if dataset.format == "tfrecord" else ()
    return [Series(dataset, split, index=index) for index in ("", *indexes)]


def folders_of(dataset: Dataset) -> list[str]:
    """All of them, parents first; the data folder itself is the empty name."""
    found = {"", *SPLITS}
    for series in (one for split in SPLITS for one in series_of(dataset, split) if one.count):
        found.update(series.folders(), [series.top.partition("/")[0]])
    return sorted(found)

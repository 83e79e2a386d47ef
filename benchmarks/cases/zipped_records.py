"""An archive's directory is read again for each record, without workers."""

import tempfile
import zipfile

import torch
from loop import FIXED, train
from torch.utils.data import DataLoader, Dataset


class Archive(Dataset):
    def __init__(self, path):
        self.path, self.kept = path, zipfile.ZipFile(path) if FIXED else None

    def __len__(self):
        return 40 * 8

    def read_record(self, name):
        if self.kept:
            return self.kept.read(name)
        with zipfile.ZipFile(self.path) as archive:
            return archive.read(name)

    def __getitem__(self, index):
        return torch.tensor(list(self.read_record(str(index))))


with tempfile.NamedTemporaryFile() as file:
    with zipfile.ZipFile(file.name, "w") as archive:
        for number in range(600):
            archive.writestr(str(number), f"{number:64}")
    train(DataLoader(Archive(file.name), 8))

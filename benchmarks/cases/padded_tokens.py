"""Trains on token sequences of mixed length; fault: random batches are mostly padding."""

import json
import sys
import time

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

FIXED = "--fixed" in sys.argv
BATCH, PAD = 64, 0


def pad_batch(sequences):
    input_ids = pad_sequence(sequences, batch_first=True, padding_value=PAD)
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}


def main():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(4.2, 0.8, 3200).clip(8, 1024).astype(int)
    sequences = [torch.randint(1, 30_000, (length,)) for length in lengths]
    if FIXED:  # sequences of similar length share a batch
        batches = rng.permutation(lengths.argsort().reshape(-1, BATCH)).tolist()
        loader = DataLoader(sequences, batch_sampler=batches, collate_fn=pad_batch, num_workers=1)
    else:
        loader = DataLoader(sequences, batch_size=BATCH, shuffle=True, collate_fn=pad_batch, num_workers=1)

    samples, wait, tokens, slots = 0, 0.0, 0, 0
    start = mark = time.perf_counter()
    for batch in loader:
        wait += time.perf_counter() - mark
        mask = batch["attention_mask"].numpy()
        time.sleep(mask.size * 2.5e-6)  # the accelerator step, which pays for padding too
        samples, tokens, slots = samples + len(mask), tokens + int(mask.sum()), slots + mask.size
        mark = time.perf_counter()
    end = time.perf_counter()
    print(
        json.dumps(
            {
                "samples": samples,
                "seconds": end - start,
                "wait_seconds": wait + end - mark,
                "padding_fraction": 1 - tokens / slots,
            }
        )
    )


if __name__ == "__main__":
    main()

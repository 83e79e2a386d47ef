"""The Transformers Trainer: accelerate reads ahead, accumulation fetches in bursts, and training stops mid-epoch."""

import json

import photos
import torch
import transformers

SAMPLES = {"train": 0, "eval": 0}


class Sentences(torch.utils.data.Dataset):
    def __init__(self, count):
        self.tokens = torch.randint(1, 100, (count, 12))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": photos.fetch(self.tokens[index]), "labels": index % 2}


def count(model, args, kwargs):
    SAMPLES["train" if model.training else "eval"] += len(kwargs["input_ids"])
    if model.training:
        photos.accelerator_step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=100, **sizes))
    model.register_forward_pre_hook(count, with_kwargs=True)
    arguments = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        max_steps=photos.COUNT // 14,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=3,
        dataloader_num_workers=photos.WORKERS,
        eval_strategy="steps",
        eval_steps=5,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=Sentences(photos.COUNT), eval_dataset=Sentences(14)).train()
    print(json.dumps(SAMPLES))

"""The usual fine-tunes with Trainer and SentenceTransformerTrainer, set up for speed.

Each saves a model in `folder`, and returns the seconds of its training. As a program, this is a
whole fine-tune on SST-2, which prints its accuracy.
"""

import sys
import time
from pathlib import Path

import torch
import transformers

from benchmarks import data

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2_RATE, SST2_BATCH = 8.6e-5, 32  # as `bitlean finetune` derives them


def settings(folder, seed, epochs, lr, batch_size=16, bf16=False):
    """The schedule is that of `bitlean finetune`."""
    transformers.set_seed(seed)
    return {
        "output_dir": folder,
        "num_train_epochs": epochs,
        "learning_rate": lr,
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": 64,
        "warmup_steps": 0.1,
        "weight_decay": 0.01,
        "optim": "adamw_torch_fused",
        "bf16": bf16,
        "seed": seed,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def timed(trainer):
    started = time.perf_counter()
    trainer.train()
    return time.perf_counter() - started


def trainer_of(model, tokenizer, rows, given, collator=None):
    arguments = transformers.TrainingArguments(**given, train_sampling_strategy="group_by_length")
    return transformers.Trainer(model, arguments, collator, rows, processing_class=tokenizer)


def tagging(name, rows, folder, **options):
    given, tokenizer = settings(folder, **options), transformers.AutoTokenizer.from_pretrained(name)
    kinds = sorted({tag[2:] for row in rows for tag in row["tags"]} - {""})
    tags = ["O", *(f"{place}-{kind}" for kind in kinds for place in "BI")]

    def encoded(row):
        words = (tokens := tokenizer(row["tokens"], is_split_into_words=True)).word_ids()
        labels = [
            -100 if word in (None, before) else tags.index(row["tags"][word])
            for before, word in zip([None, *words], words, strict=False)
        ]
        return {**tokens, "labels": labels}

    model = transformers.AutoModelForTokenClassification.from_pretrained(
        name, id2label=dict(enumerate(tags))
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    seconds = timed(trainer := trainer_of(model, tokenizer, [*map(encoded, rows)], given, collator))
    trainer.save_model()
    return seconds


def reranking(name, rows, folder, max_length, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, model_max_length=max_length)
    rows = [
        {**tokenizer(r["query"], r["passage"], truncation=True), "labels": [float(r["label"])]}
        for r in rows
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name,
        problem_type="multi_label_classification",  # for its loss, binary cross-entropy
    )
    seconds = timed(trainer := trainer_of(model, tokenizer, rows, settings(folder, **options)))
    model.config.problem_type = None
    trainer.save_model()
    return seconds


def embedding(name, rows, folder, max_length, **options):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    (model := st.SentenceTransformer(name, device="cpu")).max_seq_length = max_length
    arguments = st.SentenceTransformerTrainingArguments(
        **settings(folder, **options), batch_sampler="no_duplicates"
    )
    loss = MultipleNegativesRankingLoss(model)
    seconds = timed(
        st.SentenceTransformerTrainer(model, arguments, Dataset.from_list(rows), loss=loss)
    )
    model.save(folder, create_model_card=False)
    return seconds


def sst2(source, folder, seed, precision):
    given = settings(folder, int(seed), 1, SST2_RATE, SST2_BATCH, bf16=precision == "bf16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

    def rows(split):
        texts, labels = data.sst2(Path(source), split)
        encoded = zip(tokenizer(texts).input_ids, labels, strict=True)
        return [{"input_ids": ids, "labels": label} for ids, label in encoded]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)
    (trainer := trainer_of(model, tokenizer, rows("train"), given)).train()
    trainer.save_model()
    found = trainer.predict(sorted(rows("dev"), key=lambda row: len(row["input_ids"])))
    return torch.tensor(found.predictions.argmax(1) == found.label_ids).float().mean().item()


if __name__ == "__main__":
    sys.modules["kernels"] = None
    print(sst2(*sys.argv[1:]))

"""A Hugging Face model as a classifier: loading it, tokenizing for it, and scoring it."""

from argparse import Namespace
from typing import Any

from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding

from bitlean.cli.messages import note
from bitlean.cli.pretrained import Pretrained, Row, Task, checked_max_length, load_pretrained
from bitlean.data.examples import Dataset, Example

_TOKENIZED_AT_ONCE = 4096


def load_classifier(name: str, arguments: Namespace, data: Dataset) -> Task:
    def set_labels(config: Any) -> None:
        config.id2label = dict(enumerate(_in_order_of_head(data.labels, config.id2label or {})))
        config.label2id = {label: index for index, label in config.id2label.items()}
        config.problem_type = "single_label_classification"

    auto_class = AutoModelForSequenceClassification
    pretrained = load_pretrained(name, arguments, auto_class, "classification", set_labels)
    tokenizer, pairs = pretrained.tokenizer, len(data.train[0].texts) == 2
    least = tokenizer.num_special_tokens_to_add(pair=pairs) + 1 + pairs
    # Inference then cuts texts as training did.
    tokenizer.model_max_length = checked_max_length(arguments.max_length, pretrained, least)
    # On the left, padding would shift the positions. XLNet's head reads the last of them.
    if pretrained.model.config.model_type != "xlnet":
        tokenizer.padding_side = "right"
    return Task(
        pretrained,
        "SEQ_CLS",
        _encode(pretrained, data.train),
        _encode(pretrained, data.evaluation),
        DataCollatorWithPadding(tokenizer),
        _count_correct,
        lambda mean, count: {"accuracy": mean, "evaluated_rows": count},
    )


def _encode(pretrained: Pretrained, examples: list[Example]) -> list[Row]:
    rows, limit = [], pretrained.tokenizer.model_max_length
    for start in range(0, len(examples), _TOKENIZED_AT_ONCE):
        chunk = examples[start : start + _TOKENIZED_AT_ONCE]
        columns = map(list, zip(*(example.texts for example in chunk), strict=True))
        encoded = pretrained.tokenizer(*columns, truncation=True, max_length=limit)
        for index, example in enumerate(chunk):
            features = {name: values[index] for name, values in encoded.items()}
            rows.append({**features, "labels": pretrained.model.config.label2id[example.label]})
    if full := sum(len(row["input_ids"]) == limit for row in rows):
        note(f"{full:,} of {len(rows):,} rows reach {limit} tokens, and are cut there")
    return rows


def _count_correct(model: Any, batch: Any) -> tuple[float, int]:
    labels = batch.pop("labels")
    return int((model(**batch).logits.argmax(dim=-1) == labels).sum()), len(labels)


def _in_order_of_head(labels: list[str], id2label: dict[Any, str]) -> list[str]:
    """A head that already knows these labels keeps their ids."""
    ids = {str(label).casefold(): int(index) for index, label in id2label.items()}
    if ids.keys() == {label.casefold() for label in labels}:
        return sorted(labels, key=lambda label: ids[label.casefold()])
    return labels

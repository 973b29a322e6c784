"""What the tasks share whose head has an output for each label: keeping what it has learned."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bitlean.data.cells import label_key
from bitlean.data.messages import listed
from bitlean.training import new_head
from bitlean.training.batches import generator_for
from bitlean.training.pretrained import (
    Pretrained,
    checked_max_length,
    load_pretrained,
    own_max_length,
)
from bitlean.training.progress import log
from bitlean.training.tasks.task import Task

_LEAST_FITTED, _FITTED_FOR_A_LABEL = 256, 40  # rows


class Headed(Task):
    """A model that has such a head already starts by predicting as it did."""

    earlier_labels: list[str]  # those of its trained head, if it has one
    keeps_head: bool
    penalty: ClassVar[float] = 2e-4  # what a squared weight costs in a new head's fit

    def outputs(self, batch: list[int]) -> tuple[Tensor, Tensor]:
        """Logits and their targets, with a row for each thing that is predicted."""
        raise NotImplementedError

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over the rows."""
        raise NotImplementedError

    def forward(self, batch: list[int]) -> Tensor:
        return self.loss(*self.outputs(batch))

    def start(self) -> None:
        """A head that starts at random would undo what the body knows, and take long to learn."""
        if self.starts_trained:
            return
        layer = output_layer(self.model)
        features, targets = self._frozen_features(layer)
        penalty = self.penalty / targets[0].numel()  # the loss may be a mean over labels too
        new_head.fit(layer, features, lambda logits: self.loss(logits, targets), penalty)

    @torch.no_grad()
    def _frozen_features(self, layer: Any) -> tuple[Tensor, Tensor]:
        """Of as many rows as a start needs. Training does the rest."""
        wanted = max(_LEAST_FITTED, _FITTED_FOR_A_LABEL * layer.out_features)
        order = torch.randperm(len(self.rows), generator=generator_for(self.options.seed, -1))
        rows = sorted(order[:wanted].tolist(), key=lambda row: len(self.rows[row]["input_ids"]))
        size = 2 * self.options.batch_size
        self.eval()
        with new_head.giving_features(layer):
            found = [self.outputs(rows[i : i + size]) for i in range(0, len(rows), size)]
        self.train()
        features, targets = map(torch.cat, zip(*found, strict=True))
        return features, targets

    def labels(self) -> list[str]:
        return self.data.labels

    def mixing(self, earlier: list[str]) -> Tensor | None:
        """A row for each label, of the weights by which the earlier outputs add up to its own.

        None leaves the head as it is if its size fits, and else starts a new one.
        """
        return _by_name(earlier, self.labels())

    def load(self, name: str, quant: str | None) -> Pretrained:
        mixing = None

        def configure(config: Any) -> None:
            nonlocal mixing
            has_head = (config.architectures or [""])[0].endswith(self.head)
            earlier = [str(label) for _, label in sorted(config.id2label.items())]
            self.earlier_labels = earlier if has_head else []
            self.configure(config)
            if has_head:
                mixing = self.mixing(earlier)
            if mixing is None:
                _set_labels(config, _in_earlier_order(self.labels(), earlier))

        pretrained = load_pretrained(name, self.head, configure, quant)
        if mixing is not None:
            _mix_outputs(pretrained.model, mixing)
            _set_labels(pretrained.model.config, self.labels())
        self.keeps_head = bool(self.earlier_labels) and not pretrained.fresh
        if not pretrained.has_trained_head:
            self.set_up_new_head(pretrained)
        for module in new_head.pooling_modules(pretrained.model):
            module.requires_grad_(False)
        return pretrained

    def set_up_new_head(self, pretrained: Pretrained) -> None:
        """An adapter is for its base as that is, so it changes only what starts at random."""
        new_head.pass_features_on(pretrained, resets_pooler=not self.options.lora)

    def lengths(self, least: int) -> tuple[int, int]:
        """The tokens that training reads of a text, and those that the saved model reads."""
        if self.earlier_labels and not self.keeps_head:
            log.info(f"A new head takes the place of that for {listed(self.earlier_labels)}")
        limit = checked_max_length(self.options.max_length, self.pretrained, least)
        if self.keeps_head and self.options.max_length is None:
            return limit, own_max_length(self.pretrained)
        return limit, limit


def output_layer(model: Any) -> Any:
    """The one that gives the logits. With an adapter, this is PEFT's trained copy."""
    layers = [m for name, m in model.named_modules() if "lora_" not in name]
    count = model.config.num_labels
    return [m for m in layers if isinstance(m, nn.Linear) and m.out_features == count][-1]


def _set_labels(config: Any, labels: list[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


def _in_earlier_order(labels: list[str], earlier: list[str]) -> list[str]:
    """A head that knows just these labels keeps their ids."""
    ids = {label_key(label): index for index, label in enumerate(earlier)}
    if ids.keys() != set(map(label_key, labels)):
        return labels
    return sorted(labels, key=lambda label: ids[label_key(label)])


def _by_name(earlier: list[str], labels: list[str]) -> Tensor | None:
    """A known label keeps its output. A new one gets their mean, which is never the greatest."""
    ids, keys = {label_key(x): i for i, x in enumerate(earlier)}, list(map(label_key, labels))
    if len(earlier) == 1 or (len(earlier) == len(keys) and ids.keys() == set(keys)):
        return None
    if ids.keys().isdisjoint(keys):
        ids = {str(index): index for index in range(len(earlier))}
        if not ids.keys() >= set(keys):
            return None
    new, unused = [key for key in keys if key not in ids], [key for key in ids if key not in keys]
    if len(new) == len(unused):  # as if they were renamed
        ids |= {key: ids[old] for key, old in zip(new, unused, strict=True)}
    mixing = torch.full((len(labels), len(earlier)), 1 / len(earlier), device="cpu")
    for row, key in zip(mixing, keys, strict=True):
        if key in ids:
            row.zero_()[ids[key]] = 1
    return mixing


@torch.no_grad()
def _mix_outputs(model: Any, mixing: Tensor) -> None:
    layer = output_layer(model)
    mixing = mixing.to(layer.weight.device, layer.weight.dtype)
    layer.weight = nn.Parameter(mixing @ layer.weight)
    if layer.bias is not None:
        layer.bias = nn.Parameter(mixing @ layer.bias)
    layer.out_features = model.num_labels = len(mixing)

"""Saving what a fine-tune trained, and scoring it as it was saved."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from bitlean.cli import processes
from bitlean.cli.allocator import release_freed_memory
from bitlean.cli.callbacks import redraw_gap
from bitlean.cli.messages import note
from bitlean.cli.pretrained import Task
from bitlean.convert.atomic import writing


def save_trained(model: Any, task: Task, arguments: Namespace, target: Path) -> None:
    """With --lora, this is only the adapter."""
    if arguments.lora:
        from bitlean.cli.adapter import save_adapter  # imports PEFT, which takes a second

        save_adapter(model, task, target)
    else:
        _save_model(model, target)
    with writing(target / "tokenizer.json"):
        task.pretrained.tokenizer.save_pretrained(target)


def save_merged(task: Task, target: Path) -> None:
    """Into the base's own weights: those that --quant held would bring their rounding along."""
    from bitlean.cli.adapter import load_adapter
    from bitlean.lora import merge

    release_freed_memory()
    _save_model(merge(load_adapter(task.pretrained.load_base(None), target)), target)


def _save_model(model: Any, target: Path) -> None:
    with writing(target / "model.safetensors"):
        model.save_pretrained(target)


def score_saved(task: Task, arguments: Namespace, target: Path) -> dict[str, float]:
    release_freed_memory()
    if arguments.adapter_only:
        from bitlean.cli.adapter import load_adapter

        if arguments.quant:
            note(f"The score is that of the adapter on its base in {arguments.quant}")
        model = load_adapter(task.pretrained.load_base(arguments.quant), target)
    else:
        model = task.pretrained.auto_class.from_pretrained(target, trust_remote_code=False)
    device = arguments.device if processes.count() == 1 else arguments.device.type
    return _evaluate(task, model.to(device).eval(), arguments.batch_size)


@torch.no_grad()
def _evaluate(task: Task, model: Any, size: int) -> dict[str, float]:
    rows, scores = sorted(task.evaluation, key=lambda row: len(row["input_ids"])), [(0.0, 0)]
    starts = range(0, len(rows), size)[processes.rank() :: processes.count()]
    quiet = bool(processes.rank())
    for start in tqdm(starts, "Evaluating", delay=3, mininterval=redraw_gap(), disable=quiet):
        scores.append(task.score(model, task.collate(rows[start : start + size]).to(model.device)))
    score, count = processes.total(*map(sum, zip(*scores, strict=True)))
    return task.results(score / count, int(count))

"""The fine-tune itself, on transformers' Trainer."""

import gc
import os
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

import bitlean
from bitlean.cli import processes
from bitlean.cli.allocator import keep_freed_memory
from bitlean.cli.callbacks import Checkpointer, Diverged, NoStepsLeft, Progress
from bitlean.cli.classifier import load_classifier
from bitlean.cli.dropout import use_quick_dropout
from bitlean.cli.language_model import load_language_model
from bitlean.cli.messages import UserError, note
from bitlean.cli.output_folder import OutputFolder
from bitlean.cli.pretrained import Task
from bitlean.cli.saved_model import save_merged, save_trained, score_saved
from bitlean.convert.atomic import writing
from bitlean.data.corpus import Corpus
from bitlean.data.examples import Dataset
from bitlean.integrations.fusing.patching import FuseWarning
from bitlean.integrations.transformers import make_optimizer

_WARMUP_SHARE = 0.1


def fine_tune(
    arguments: Namespace, data: Dataset | Corpus, folder: OutputFolder, target: Path
) -> dict[str, float]:
    """Train, from the folder's checkpoint if any, save the model to `target`, and score it."""
    transformers.logging.set_verbosity_error()  # its advice is for those who call it themselves
    transformers.logging.disable_progress_bar()
    transformers.set_seed(arguments.seed)
    checkpoint = folder.own_checkpoint
    note(f"Resuming from {checkpoint}" if checkpoint else f"Loading {arguments.model}")
    # Loading the weights here, and not only in Trainer, also maps old names such as gamma and beta.
    source = str(checkpoint) if checkpoint and not arguments.lora else arguments.model
    if isinstance(data, Corpus):
        task = load_language_model(source, arguments, data)
    else:
        task = load_classifier(source, arguments, data)
    with warnings.catch_warnings(action="always", category=FuseWarning):
        warnings.showwarning = lambda message, *_, **__: note(str(message))
        results = _train_and_save(task, arguments, folder, target)
    task.pretrained.model = None
    gc.collect()  # Trainer is in cycles, and holds the model and the optimizer's state
    if arguments.lora and not arguments.adapter_only and not processes.rank():
        save_merged(task, target)
        gc.collect()
    processes.wait_for_all()
    return score_saved(task, arguments, target) | results


def _train_and_save(
    task: Task, arguments: Namespace, folder: OutputFolder, target: Path
) -> dict[str, float]:
    checkpoint, model = folder.own_checkpoint, _model_to_train(task, arguments)
    uses_cache = getattr(model.config, "use_cache", None)
    training_args = _training_arguments(arguments, folder.scratch)
    optimizer = make_optimizer(model, training_args) if arguments.optimizer == "adamw8bit" else None
    checkpointer, progress = Checkpointer(folder, arguments.save_every), Progress()
    trainer = _Trainer(
        model,
        training_args,
        data_collator=task.collate,
        train_dataset=task.train,
        processing_class=task.pretrained.tokenizer,
        optimizers=(optimizer, None),
        callbacks=[progress, checkpointer],
    )
    trainer.remove_callback(PrinterCallback)
    # Trainer turns it off in the config, and with that in each model that it saves.
    if uses_cache is not None:
        model.config.use_cache = uses_cache

    keep_freed_memory()
    started = time.perf_counter()
    try:
        with checkpointer.catching_signals(), suppress(NoStepsLeft):
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        progress.close()
        if not all(param.isfinite().all() for param in model.parameters() if param.requires_grad):
            raise Diverged
        results = {"training_seconds": time.perf_counter() - started, **_state_sizes(trainer)}
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        bitlean.fuse(model, enabled=False)
        if not processes.rank():
            save_trained(model, task, arguments, target)
    except Diverged:
        if not processes.rank():
            folder.discard_own_checkpoint()
        processes.wait_for_all()
        raise UserError("training diverged, so no model was saved: try a lower --lr") from None
    except Exception as error:
        if checkpoint and not progress.has_begun:
            raise UserError(
                f"cannot resume from {checkpoint} ({error}): use --overwrite"
            ) from error
        raise
    finally:
        progress.close()
    return results


def _model_to_train(task: Task, arguments: Namespace) -> Any:
    model = task.pretrained.model
    if arguments.lora:
        from bitlean.cli.adapter import with_adapter  # imports PEFT, which takes a second

        model = with_adapter(task, arguments.lora)
    if arguments.precision == "int8":
        # Without a number, as under torchrun, the device is the process's own.
        device = arguments.device if processes.count() == 1 else arguments.device.type
        bitlean.fuse(model.to(device))
    use_quick_dropout(model)
    return model


def _state_sizes(trainer: Trainer) -> dict[str, int]:
    assert trainer.optimizer is not None
    states = trainer.optimizer.state
    return {
        "optimizer_bytes": sum(t.nbytes for state in states.values() for t in state.values()),
        "fp32_optimizer_bytes": 8 * sum(param.numel() for param in states),
    }


@dataclass
class _OnOneDevice(TrainingArguments):
    """Left alone, Trainer takes the first GPU, and copies the model to all others at each step."""

    chosen_device: str | None = None

    def __post_init__(self) -> None:
        if self.chosen_device:
            os.environ["ACCELERATE_TORCH_DEVICE"] = self.chosen_device
        super().__post_init__()

    @property
    def device(self) -> torch.device:
        usual = super().device
        if self.chosen_device and torch.accelerator.device_count() > 1:
            torch.accelerator.set_device_index(self.chosen_device)
            return torch.device(self.chosen_device)
        # Older releases load a checkpoint to "cpu:0", which torch does not know.
        return torch.device("cpu") if usual.type == "cpu" else usual

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


def _training_arguments(arguments: Namespace, scratch: Path) -> TrainingArguments:
    on_cpu = arguments.device.type == "cpu"
    return _OnOneDevice(
        output_dir=str(scratch),
        chosen_device=None if on_cpu or processes.count() > 1 else str(arguments.device),
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=arguments.batch_size,
        learning_rate=arguments.lr,
        weight_decay=arguments.weight_decay,
        warmup_steps=_WARMUP_SHARE,
        optim="adamw_torch_fused",
        bf16=arguments.precision == "bf16",
        seed=arguments.seed,
        save_strategy="no",
        logging_steps=10,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
        use_cpu=on_cpu,
        dataloader_pin_memory=not on_cpu,
        ddp_backend="gloo" if on_cpu and processes.count() > 1 else None,
        # With this, DDP also keeps its first buckets, whose layout decides the order of its sums.
        ddp_find_unused_parameters=True,
    )


class _RepeatableLengthGroups(LengthGroupedSampler):
    """Batches of like length need little padding. Seeded by the epoch, their order can resume."""

    def __init__(
        self, batch_size: int, lengths: list[int], seed: int, epoch: Callable[[], int]
    ) -> None:
        super().__init__(batch_size, lengths=lengths)
        self._seed = seed
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self.generator = torch.Generator().manual_seed(self._seed + 1_000_003 * self._epoch())
        order = list(super().__iter__())
        # Transformers' order runs from long to short over and over; a short batch stays last.
        full_batches, size = len(order) // self.batch_size, self.batch_size
        shuffled = torch.randperm(full_batches, generator=self.generator).tolist()
        for batch in [*shuffled, full_batches]:
            yield from order[batch * size : (batch + 1) * size]


class _Trainer(Trainer):
    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        with writing(Path(str(self.args.output_dir), f"checkpoint-{self.state.global_step}")):
            super()._save_checkpoint(*args, **options)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """As Trainer's, but each failure names its file, and PEFT does not ask the hub."""
        if not self.args.should_save:
            return
        folder, model = Path(str(output_dir)), self.accelerator.unwrap_model(self.model)
        is_adapter = hasattr(model, "peft_config")
        with writing(folder / f"{'adapter_' * is_adapter}model.safetensors"):
            model.save_pretrained(folder, **{"save_embedding_layers": False} if is_adapter else {})
        with writing(folder / "tokenizer.json"):
            cast(Any, self.processing_class).save_pretrained(folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with writing(Path(output_dir, "optimizer.pt")):
            super()._save_optimizer_and_scheduler(output_dir)

    def _prepare_inputs(self, inputs: Any) -> Any:
        model: Any = self.model
        no_cache = {"use_cache": False} if model.can_generate() else {}
        return {**super()._prepare_inputs(inputs), **no_cache}

    def _get_train_sampler(self, train_dataset: Any = None) -> LengthGroupedSampler:
        rows: Any = self.train_dataset
        lengths = [len(row["input_ids"]) for row in rows]
        size = self.args.train_batch_size
        # Trainer's own set_epoch does not reach a sampler that is both shared out and resumed.
        steps = -(-len(rows) // (size * processes.count()))
        return _RepeatableLengthGroups(
            size, lengths, self.args.seed, lambda: self.state.global_step // steps
        )

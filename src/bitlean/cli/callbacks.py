"""What happens between the steps of a fine-tune: the progress bar, and checkpoints."""

import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from bitlean.cli import processes
from bitlean.cli.output_folder import OutputFolder


class Diverged(Exception):
    pass


class NoStepsLeft(Exception):
    pass


def redraw_gap() -> float:
    return 0.1 if sys.stderr.isatty() else 15  # a log file keeps every redraw


class Progress(TrainerCallback):
    _bar: "tqdm[Any] | None" = None

    @property
    def has_begun(self) -> bool:
        return self._bar is not None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            unit="step",
            mininterval=redraw_gap(),
            disable=bool(processes.rank()),
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._bar is not None and "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise Diverged
            self._bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Checkpointer(TrainerCallback):
    """Saves by the clock, when the process is asked to stop, and after the last step."""

    def __init__(self, folder: OutputFolder, interval: float) -> None:
        self._folder = folder
        self._interval = interval
        self._saved_at = time.monotonic()
        self._asked_to_stop = self._stopping = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def ask_to_stop(*_: object) -> None:
            if self._asked_to_stop:
                raise KeyboardInterrupt("Add --resume to go on from the last checkpoint.")
            self._asked_to_stop = True

        earlier = {
            kind: signal.signal(kind, ask_to_stop) for kind in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for kind, handler in earlier.items():
                signal.signal(kind, handler)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            raise NoStepsLeft  # in a fractional last epoch, Trainer would take one more

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # All processes must save, and stop, after the same step.
        is_late = time.monotonic() - self._saved_at >= self._interval
        late, self._stopping = map(bool, processes.total(is_late, self._asked_to_stop))
        control.should_save = late or self._stopping or state.global_step >= state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        processes.wait_for_all()  # each writes its own random state
        if not processes.rank():
            self._folder.keep_checkpoint(self._folder.scratch / f"checkpoint-{state.global_step}")
        processes.wait_for_all()
        self._saved_at = time.monotonic()
        if self._stopping:
            raise KeyboardInterrupt(f"Step {state.global_step} is saved: add --resume to go on.")

"""What a run does beside its plain steps. It is chosen at the start, and kept in the record."""

from typing import Any, NamedTuple

from bitlean.data.dataset import Dataset
from bitlean.errors import UserError
from bitlean.training.options import Options
from bitlean.training.progress import log

_HELD_OUT = 0.1
# With more rows, or so much text that it gets fewer epochs, a tenth more is not worth a round.
_ENOUGH_ROWS, _LEAST_EPOCHS = 4500, 3


class Recipe(NamedTuple):
    """Runs that began before format version 3 have none of it."""

    keeps_best_step: bool = False  # by its score on the held-out rows
    trains_on_held_out: bool = False  # in a second round, after it has been measured on them
    steps_used_rows: bool = False  # of the table of words, and not all of them
    may_skip_dropout: bool = False  # where the task is better without

    @classmethod
    def of(cls, options: Options, earlier: dict[str, Any]) -> "Recipe":
        """`earlier` has the settings of the run that goes on, if one does. Flags overrule."""
        if earlier.get("trains_on_held_out") and options.holdout is not None:
            raise UserError("the run that is there began without --holdout: leave it out")
        if earlier:
            return cls(*(bool(earlier.get(name)) for name in cls._fields))
        is_left_to_us = options.epochs is None
        return cls(is_left_to_us, is_left_to_us and options.holdout is None, True, True)

    def held_out_share(self, options: Options) -> float:
        """The rows of --eval only give the score. They never choose a step."""
        if options.eval is not None and not self.keeps_best_step:
            return 0
        return _HELD_OUT if options.holdout is None else float(options.holdout)

    def fitted_to(self, data: Dataset, epochs: float) -> "Recipe":
        """It tells the user what becomes of the held-out rows."""
        if not data.validation:
            return self._replace(keeps_best_step=False, trains_on_held_out=False)
        is_small = len(data.train) < _ENOUGH_ROWS and epochs >= _LEAST_EPOCHS
        are_needed = self.trains_on_held_out and is_small
        fate = ", and then trained on too" if are_needed else "; --holdout 0 trains on all"
        log.info(f"Some of the data is held out to measure on{fate}")
        return self._replace(trains_on_held_out=are_needed)

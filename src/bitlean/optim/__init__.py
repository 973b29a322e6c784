"""Optimizers with 4-bit, 8-bit or 32-bit state, each stepped by one fused kernel."""

import bitlean.needs_torch  # noqa: F401  # isort: skip

from bitlean.optim.adagrad import Adagrad, Adagrad8bit, Adagrad32bit
from bitlean.optim.adam import Adam, Adam8bit, Adam32bit, AdamW, AdamW4bit, AdamW8bit, AdamW32bit
from bitlean.optim.ademamix import AdEMAMix, AdEMAMix8bit, AdEMAMix32bit
from bitlean.optim.by_name import Optimizer1State, Optimizer2State
from bitlean.optim.lamb import LAMB, LAMB8bit, LAMB32bit
from bitlean.optim.lars import LARS, LARS8bit, LARS32bit
from bitlean.optim.lion import Lion, Lion8bit, Lion32bit
from bitlean.optim.muon import Muon8bit
from bitlean.optim.overrides import GlobalOptimManager
from bitlean.optim.paged import PagedAdam8bit, PagedAdamW8bit, PagedAdamW32bit, PagedLion8bit
from bitlean.optim.rmsprop import RMSprop, RMSprop8bit, RMSprop32bit
from bitlean.optim.sgd import SGD, SGD8bit, SGD32bit

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "AdEMAMix8bit",
    "AdEMAMix32bit",
    "Adagrad",
    "Adagrad8bit",
    "Adagrad32bit",
    "Adam",
    "Adam8bit",
    "Adam32bit",
    "AdamW",
    "AdamW4bit",
    "AdamW8bit",
    "AdamW32bit",
    "GlobalOptimManager",
    "LAMB8bit",
    "LAMB32bit",
    "LARS8bit",
    "LARS32bit",
    "Lion",
    "Lion8bit",
    "Lion32bit",
    "Muon8bit",
    "Optimizer1State",
    "Optimizer2State",
    "PagedAdam8bit",
    "PagedAdamW8bit",
    "PagedAdamW32bit",
    "PagedLion8bit",
    "RMSprop",
    "RMSprop8bit",
    "RMSprop32bit",
    "SGD8bit",
    "SGD32bit",
]

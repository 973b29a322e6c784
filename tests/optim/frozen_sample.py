"""Frozen samples of optimizer state, with the values that they stand for.

For a new format version, run `python -m tests.optim.frozen_sample`. Never rewrite an old sample.
"""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from bitlean.optim.state import FORMAT_VERSION, as_floats
from tests.helpers import VARIANTS, make, parameter, train


def build(variant):
    groups = [
        {"params": [parameter(2, 32), parameter(65, 4), parameter(3)]},
        {"params": [parameter(9)], "block_wise": False, "percentile_clipping": 5},
    ]
    return make(variant, groups, min_8bit_size=4)


def meaning_of(variant, optimizer):
    """Every seventh decoded value, which keeps the sample small."""
    pairs = zip(*optimizer._parameters_and_settings(optimizer.param_groups), strict=True)
    return {
        f"{variant}/value/{index}/{name}": values.flatten()[::7].clone()
        for index, (param, settings) in enumerate(pairs)
        for name, values in as_floats(optimizer.state[param], param, settings.rule.slots).items()
    }


def state_dict_in(path, variant):
    states = {}
    for key, tensor in load_file(path).items():
        owner, kind, index, name = key.split("/")
        if (owner, kind) == (variant, "state"):
            states.setdefault(int(index), {})[name] = tensor
    with safe_open(path, "pt") as file:
        return {"state": states, "param_groups": json.loads(file.metadata()[variant])}


if __name__ == "__main__":
    tensors, groups = {}, {}
    for variant in VARIANTS:
        train(optimizer := build(variant), 3)
        saved = optimizer.state_dict()
        groups[variant] = json.dumps(saved["param_groups"])
        tensors |= meaning_of(variant, optimizer)
        for index, state in saved["state"].items():
            tensors |= {f"{variant}/state/{index}/{name}": state[name] for name in state}
    path = Path(__file__).with_name(f"state_v{FORMAT_VERSION}.safetensors")
    assert not path.exists(), f"{path} is frozen"
    save_file(tensors, path, groups)

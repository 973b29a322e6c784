"""SmolLM2-135M: greedy generation, and the bytes that its weights take."""

import statistics

import torch
from torch import nn
from transformers import AutoTokenizer, logging

from benchmarks.language_model import CONTENDERS, MODEL
from benchmarks.timing import ratio, time_in_turns

NEW_TOKENS = 32
OURS = ("int8", "nf4", "int8, bf16", "nf4, bf16")


def bytes_per_weight(model, ids):
    """Of the blocks' linear layers, with all that a forward and a backward pass leave on them."""
    with torch.enable_grad():
        embedded = model.get_input_embeddings()(ids).detach().requires_grad_()
        torch.autograd.grad(model.model(inputs_embeds=embedded)[0].sum(), embedded)
    layers = [module for module in model.model.modules() if isinstance(module, nn.Linear)]
    storages, seen = {}, set()

    def visit(value):
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor) and not hasattr(value, "__tensor_flatten__"):
            storages[value.data_ptr()] = value.nbytes
        if isinstance(value, dict | tuple | list):
            for item in value.values() if isinstance(value, dict) else value:
                visit(item)
        elif not callable(value) or isinstance(value, nn.Linear):
            visit(getattr(value, "__dict__", None))

    visit(layers)
    return sum(storages.values()) / sum(m.in_features * m.out_features for m in layers)


@torch.no_grad()
def run(report, arguments):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    models = {name: make() for name, make in CONTENDERS.items()}
    prompt = tokenizer("The history of the city begins with", return_tensors="pt").input_ids
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    calls = {name: lambda m=model: m.generate(prompt, **options) for name, model in models.items()}
    times = time_in_turns(calls, rounds=7, slow=6.0, warm_ups=1)
    rows = [
        [
            name,
            f"{NEW_TOKENS / statistics.median(times[name].values()):.1f}",
            *("" if "bitlean" in name else ratio(times, name, f"bitlean {s}") for s in OURS),
            f"{bytes_per_weight(model, prompt):.3f}" if "torchao" not in name else "",
        ]
        for name, model in models.items()
    ]
    header = ["Model", "Tokens/s", *(f"Over {name}" for name in OURS), "Bytes per weight"]
    report.table("SmolLM2-135M, greedy generation", header, rows)

"""SmolLM2-135M: greedy generation, perplexity, and the bytes that its weights take."""

import math
import statistics

import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, logging

from benchmarks.report import print_table, ratio, time_in_turns
from bitlean.integrations.transformers import BitleanConfig

MODEL = "HuggingFaceTB/SmolLM2-135M"
NEW_TOKENS, WINDOWS, WINDOW = 32, 32, 512
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def load(config=None, dtype=torch.float32):
    options = {"quantization_config": config} if config else {}
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, **options)


def with_torchao():
    model = load(dtype=torch.bfloat16)
    quantize_(model.model, Int8WeightOnlyConfig())
    return model


CONTENDERS = {
    "bitlean int8": lambda: load(BitleanConfig("int8")),
    "bitlean nf4": lambda: load(BitleanConfig("nf4")),
    "bitlean int8-weight": lambda: load(BitleanConfig("int8-weight")),
    "bitlean fp8": lambda: load(BitleanConfig("fp8")),
    "bitlean int8, with head and table": lambda: load(BitleanConfig(heads=True, embeddings=True)),
    "bitlean int8, bf16": lambda: load(BitleanConfig("int8"), torch.bfloat16),
    "bitlean nf4, bf16": lambda: load(BitleanConfig("nf4"), torch.bfloat16),
    "torch fp32": load,
    "torch bf16": lambda: load(dtype=torch.bfloat16),
    "bitsandbytes int8": lambda: load(BitsAndBytesConfig(load_in_8bit=True)),
    "bitsandbytes int8, no threshold": lambda: load(
        BitsAndBytesConfig(True, llm_int8_threshold=0.0)
    ),
    "bitsandbytes nf4": lambda: load(BitsAndBytesConfig(**NF4)),
    "torchao int8 weights, bf16": with_torchao,
}


def perplexity(model, windows):
    losses = [float(model(ids, labels=ids).loss) for ids in windows.split(1)]
    return math.exp(statistics.mean(losses))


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
def run(arguments):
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
            *(
                ratio(times, name, f"bitlean {s}") * ("bitlean" not in name)
                for s in ("int8", "nf4")
            ),
            f"{bytes_per_weight(model, prompt):.3f}" if "torchao" not in name else "",
        ]
        for name, model in models.items()
    ]
    header = ["Model", "Tokens/s", "Time over bitlean int8's", "Over nf4's", "Bytes per weight"]
    print_table("SmolLM2-135M, greedy generation", header, rows)

    if not arguments.data:
        print("\nPerplexity needs --data, a folder with wikitext2_test.txt.")
        return
    text = (arguments.data / "wikitext2_test.txt").read_text(encoding="utf-8")[:200_000]
    windows = tokenizer(text, return_tensors="pt").input_ids[0, : WINDOWS * WINDOW].view(-1, WINDOW)
    skipped = ("bf16", "no threshold", "head and table")
    scores = {n: perplexity(m, windows) for n, m in models.items() if not n.endswith(skipped)}
    rows = [[n, f"{s:.3f}", f"{s / scores['torch fp32'] - 1:+.2%}"] for n, s in scores.items()]
    print_table("SmolLM2-135M, perplexity", ["Model", "Perplexity", "Against fp32"], rows)

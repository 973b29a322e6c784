"""Optimizers, layers and whole jobs on a CUDA device, with random weights. It needs no network."""

import copy
import random
import tempfile
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import peft
import torch
import transformers
from torch import nn

import bitlean
from benchmarks.timing import milliseconds, ratio, time_in_turns
from bitlean.encoder import Encoder
from bitlean.lora import use_int8_matmuls

PEERS = ("bitsandbytes", "torchao")


def timed(calls, device, repeats=1, graphed=False, rounds=9):
    """In a graph, a short kernel's time is not hidden behind that of its launch."""

    def runner(call):
        def repeated():
            for _ in range(repeats):
                call()

        repeated()
        if graphed and device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                repeated()
        run = graph.replay if graphed and device.type == "cuda" else repeated
        return lambda: (run(), torch.get_device_module(device).synchronize(device))

    runs = {}
    for name, call in calls.items():
        try:
            runs[name] = runner(call)
        except Exception as error:
            if not name.startswith(PEERS):
                raise
            print(f"\n{name} failed, and is left out: {error!r:.300}")
    times = time_in_turns(runs, rounds if device.type == "cuda" else 1, slow=2, warm_ups=0)
    return {name: {turn: t / repeats for turn, t in own.items()} for name, own in times.items()}


def report_columns(report, title, columns):
    """Each column has times by name, and sets them beside those of its first."""
    names = dict.fromkeys(name for times in columns.values() for name in times)

    def cell(times, name):
        if name not in times:
            return ""
        first = next(iter(times))
        return milliseconds(times[name]) + (name != first) * f" ({ratio(times, name, first)})"

    rows = [[name, *(cell(times, name) for times in columns.values())] for name in names]
    report.table(title, ["", *columns], rows)


def installed(device, *names):
    found = [name for name in names if find_spec(name.partition(".")[0])]
    return list(map(import_module, found)) if device.type == "cuda" else []


def optimizers(report, device, side, repeats):
    columns = {}
    for dtype in (torch.float32, torch.bfloat16):
        params = [
            nn.Parameter(torch.randn(side, side, device=device, dtype=dtype)) for _ in range(15)
        ]
        for param in params:
            param.grad = 0.01 * torch.randn_like(param)
        makers = {
            "bitlean": bitlean.optim.AdamW8bit,
            "bitlean, paged": bitlean.optim.PagedAdamW8bit,
            "torch fused": partial(torch.optim.AdamW, fused=True),
        }
        peers = installed(device, "bitsandbytes.optim", "torchao.optim")
        makers |= {peer.__name__: peer.AdamW8bit for peer in peers}
        calls = {name: make(params).step for name, make in makers.items()}
        # A step reads the gradient, and reads and writes the weight and two bytes of state.
        count = sum(param.numel() for param in params)
        source = torch.empty(
            count * (3 * dtype.itemsize + 4) // 16, dtype=torch.int64, device=device
        )
        calls["copying as many bytes"] = partial(torch.empty_like(source).copy_, source)
        columns[str(dtype).removeprefix("torch.")] = timed(calls, device, repeats)
    report_columns(report, f"A step of AdamW8bit, {count:,} parameters", columns)


def in_bitsandbytes(blocks, peer, scheme):
    """Replaces the linear layers, as transformers does while it loads them."""
    for parent in list(blocks.modules()):
        for name, old in parent.named_children():
            if type(old) is not nn.Linear:
                continue
            weight, sizes = old.weight.data, (old.in_features, old.out_features, False)
            if scheme == "nf4":
                new = peer.nn.Linear4bit(*sizes, weight.dtype, quant_type="nf4", device="meta")
                new.weight = peer.nn.Params4bit(weight, False, quant_type="nf4", module=new)
            else:
                new = peer.nn.Linear8bitLt(*sizes, has_fp16_weights=False, device="meta")
                new.weight = peer.nn.Int8Params(weight, False)._quantize(weight.device)
            setattr(parent, name, new.to(weight.device))
    return blocks


def in_torchao(blocks, peer, scheme):
    make = {
        "int4": partial(peer.Int4WeightOnlyConfig, 32, int4_packing_format="tile_packed_to_4d"),
        "int8": peer.Int8DynamicActivationInt8WeightConfig,
        "fp8": partial(peer.Float8DynamicActivationFloat8WeightConfig, granularity=peer.PerRow()),
    }
    peer.quantize_(blocks, make[scheme](set_inductor_config=False))
    return blocks


def converters(device, ours, **theirs):
    """By name, what quantizes the linear layers in a module."""
    found = {f"bitlean {s}": partial(bitlean.quantize, scheme=s) for s in ours}
    for peer in installed(device, "bitsandbytes"):
        for scheme in theirs["bitsandbytes"]:
            found[f"bitsandbytes {scheme}"] = partial(in_bitsandbytes, peer=peer, scheme=scheme)
    for peer in installed(device, "torchao.quantization"):
        for scheme in theirs["torchao"]:
            found[f"torchao {scheme}"] = partial(in_torchao, peer=peer, scheme=scheme)
    return found


@torch.no_grad()
def layers(report, device, config, row_counts):
    """A block's weights do not fit into the device's cache, even in 4 bits."""
    hidden, inner = config.hidden_size, config.intermediate_size
    narrow = config.head_dim * config.num_key_value_heads
    outputs = hidden, narrow, narrow, hidden, inner, inner
    shapes = [*((hidden, n) for n in outputs), (inner, hidden)]
    floats = nn.ModuleList(nn.Linear(*shape, False, device, torch.bfloat16) for shape in shapes)
    ours = ("nf4", "int4", "int8", "fp8")
    found = converters(device, ours, bitsandbytes=("nf4", "int8"), torchao=ours[1:])
    blocks = {"bf16": floats} | {name: make(copy.deepcopy(floats)) for name, make in found.items()}

    def run(block, inputs):
        return [layer(inputs[layer.in_features]) for layer in block]

    compiled, columns = torch.compile(run, dynamic=False), {}
    for rows in row_counts:
        inputs = {n: torch.randn(rows, n, device=device).bfloat16() for n in (hidden, inner)}
        calls = {name: partial(run, block, inputs) for name, block in blocks.items()}
        for name in {"torchao int8", "torchao fp8"} & calls.keys():
            # These need the compiler, which takes long, so they have only their best case.
            calls[name] = partial(compiled, blocks[name], inputs)
            if rows != row_counts[-1]:
                del calls[name]
        if rows == 1:
            columns["1 row, no graph"] = timed(calls, device, 20)
        columns[f"{rows:,} row{'s' * (rows > 1)}"] = timed(calls, device, 3, graphed=True)
    report_columns(report, "The seven layers of a block, in a CUDA graph", columns)


def language_model(report, device, config, tokens, batch):
    with device:
        floats = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    floats.generation_config.update(eos_token_id=None, pad_token_id=0)
    found = converters(device, ("nf4", "int8"), bitsandbytes=("nf4", "int8"), torchao=["int4"])
    models, prompt = {"bf16": floats.eval()}, torch.randint(9, (1, 4 * tokens), device=device)

    def convert(name):
        found[name]((model := copy.deepcopy(floats)).model.layers)
        models[name] = model

    columns = {
        "Quantizing": timed({name: partial(convert, name) for name in found}, device, rounds=1)
    }
    calls = {name: partial(m.generate, prompt, max_new_tokens=tokens) for name, m in models.items()}
    columns[f"Generating {tokens} tokens"] = timed(calls, device, rounds=3)

    def trainer(model, in_int8=False):
        model = peft.get_peft_model(
            copy.deepcopy(model),
            peft.LoraConfig(r=16, target_modules="all-linear"),
            autocast_adapter_dtype=False,
        )
        use_int8_matmuls(model.train(), in_int8)
        trained = [param for param in model.parameters() if param.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)
        ids = torch.randint(config.vocab_size, batch, device=device)

        def step():
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    calls = {name: trainer(m) for name, m in models.items() if name == "bf16" or "nf4" in name}
    calls["bitlean nf4, int8 products"] = trainer(models["bitlean nf4"], in_int8=True)
    columns[f"A LoRA step, {batch[0]} by {batch[1]} tokens"] = timed(calls, device, rounds=5)
    report_columns(report, f"A Llama of {floats.num_parameters():,} parameters", columns)


@torch.no_grad()
def encoder(report, device, config, sentences):
    generator = random.Random(0)
    lengths = torch.tensor(sorted(generator.randint(8, 128) for _ in range(sentences)))
    ids, mask = (
        torch.randint(config.vocab_size, (sentences, 128)),
        torch.arange(128) < lengths[:, None],
    )
    model = transformers.BertForSequenceClassification(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        load = partial(
            Encoder.from_pretrained, folder, device=device, dtype=torch.float16, token_budget=2**16
        )
        calls = {
            f"bitlean {q or 'fp16'}": partial(load(q), ids, mask) for q in (None, "int8", "fp8")
        }
    model.to(device, torch.float16)

    def sorted_batches(size):
        logits = []
        for some, seen, own in zip(*(t.split(size) for t in (ids, mask, lengths)), strict=True):
            logits.append(model(*(t[:, : own[-1]].to(device) for t in (some, seen))).logits)
        return torch.cat(logits).cpu()

    calls |= {
        f"transformers fp16, sorted batches of {n}": partial(sorted_batches, n) for n in (64, 256)
    }
    report_columns(
        report, "bert-base", {f"{sentences:,} sentences of 8 to 128 tokens": timed(calls, device)}
    )


def run(report, arguments):
    if not torch.cuda.is_available():
        print("\ngpu_speed needs a CUDA device.")
        return
    transformers.logging.disable_progress_bar()
    device = torch.device("cuda", 0)
    fits_a_billion = torch.cuda.get_device_properties(device).total_memory > 60e9
    optimizers(report, device, 8192 if fits_a_billion else 2048, 3)
    # Llama 3 8B, with a quarter of its blocks and of its words.
    llama = transformers.LlamaConfig(
        hidden_size=4096, intermediate_size=14336, num_hidden_layers=8, num_key_value_heads=8
    )
    layers(report, device, llama, (1, 8, 32, 128, 512, 4096))
    language_model(report, device, llama, 32, (4, 1024))
    encoder(report, device, transformers.BertConfig(), 2048)

"""A small language model trained from scratch on WikiText-2, with its curves plotted."""

from functools import partial

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM

import bitlean

STEPS, BATCH, LENGTH, VOCABULARY, RATE = 600, 8, 128, 1024, 2e-3
BASELINE = "torch AdamW, fp32"
RUNS = {
    BASELINE: (partial(torch.optim.AdamW, fused=True), False),
    "AdamW8bit": (bitlean.optim.AdamW8bit, False),
    "AdamW4bit": (bitlean.optim.AdamW4bit, False),
    "AdamW8bit, int8 matmuls": (bitlean.optim.AdamW8bit, True),
    "AdamW4bit, int8 matmuls": (bitlean.optim.AdamW4bit, True),
}


def tokens(folder):
    texts = [(folder / f"wikitext2_{s}.txt").read_text(encoding="utf-8") for s in ("valid", "test")]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[0].splitlines(True), VOCABULARY, show_progress=False)
    return [torch.tensor(tokenizer.encode(text).ids) for text in texts]


@torch.no_grad()
def mean_loss(model, rows):
    return sum(float(model(ids, labels=ids).loss) * len(ids) for ids in rows.split(16)) / len(rows)


def train(make_optimizer, int8, stream, test_rows):
    """Return the loss on a sample of the test rows by step, and on all of them at the end."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=3, use_cache=False, **sizes)
    )
    if int8:
        bitlean.quantize(model, "int8", trainable=True, heads=True)
    optimizer = make_optimizer(model.parameters(), RATE, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / 60, (STEPS - n) / (STEPS - 60))
    )
    curve = {}
    for step, starts in enumerate(torch.randint(len(stream) - LENGTH, (STEPS, BATCH, 1)), 1):
        ids = stream[starts + torch.arange(LENGTH)]
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 30 == 0:
            curve[step] = mean_loss(model, test_rows[::120])
    return curve, mean_loss(bitlean.dequantize(model), test_rows)


def run(report, arguments):
    stream, test = tokens(arguments.data)
    test_rows = test[: len(test) // LENGTH * LENGTH].view(-1, LENGTH)
    results = {name: train(*options, stream, test_rows) for name, options in RUNS.items()}
    exact_curve, exact = results[BASELINE]
    rows = [[name, f"{end:.4f}", f"{end / exact - 1:+.2%}"] for name, (_, end) in results.items()]
    report.table("A language model from scratch", ["", "Test loss", "Against fp32"], rows)
    with report.plot("from_scratch", columns=2) as (left, right):
        for name, (curve, _) in results.items():
            left.plot(curve.keys(), curve.values(), label=name)
            right.plot(curve.keys(), [100 * (curve[n] / exact_curve[n] - 1) for n in curve])
        left.set(xlabel="Step", ylabel="Test loss")
        right.set(xlabel="Step", ylabel="Against fp32 (%)")
        left.legend()

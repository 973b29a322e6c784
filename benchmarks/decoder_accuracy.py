"""GGUF files of SmolLM2-135M-Instruct, ours and llama.cpp's, by their divergence from F16."""

import re

import torch

from benchmarks import llama_cpp
from benchmarks.llama_cpp import FILES, call, exported
from bitlean.decoder import Decoder

CHUNKS, IMPORTANCE_CHUNKS = 16, 48  # of 512 tokens


def run(report, arguments):
    test, valid = (arguments.data / f"wikitext2_{name}.txt" for name in ("test", "valid"))
    folder, threads = llama_cpp.small(), ["-t", torch.get_num_threads()]
    whole = exported(folder, "SmolLM2-135M-f16", "f16")

    def made(name, program, flags):
        if not (path := FILES / name).exists():
            call(arguments, program, *flags(path))
        return path

    def theirs(kind, *flags):
        name = f"theirs-{kind}{'-importance' if flags else ''}.gguf"
        return made(name, "quantize", lambda path: [*flags, whole, path, kind])

    reading = ["-m", whole, *threads, "--chunks"]
    base = made(
        "base.kld",
        "perplexity",
        lambda p: [*reading, CHUNKS, "-f", test, "--kl-divergence-base", p],
    )
    matrix = made(
        "importance.gguf", "imatrix", lambda p: [*reading, IMPORTANCE_CHUNKS, "-f", valid, "-o", p]
    )
    files = {
        "llama.cpp, IQ4_NL": theirs("IQ4_NL"),
        "llama.cpp, IQ4_NL, importance from the validation text": theirs(
            "IQ4_NL", "--imatrix", matrix
        ),
        "bitlean, iq4_nl, --no-calibration": exported(
            folder, "SmolLM2-135M-iq4_nl", "iq4_nl", "--no-calibration"
        ),
        "bitlean, iq4_nl": exported(folder, "own-text", "iq4_nl"),
        "bitlean, iq4_nl, on the validation text": exported(
            folder, "validation", "iq4_nl", "--calibration", valid
        ),
        "llama.cpp, Q4_0": theirs("Q4_0"),
        "bitlean, q4_0, --no-calibration": exported(
            folder, "SmolLM2-135M-q4_0", "q4_0", "--no-calibration"
        ),
        "llama.cpp, Q8_0": theirs("Q8_0"),
        "bitlean, q8_0": exported(folder, "SmolLM2-135M-q8_0", "q8_0"),
    }
    rows = []
    for name, file in files.items():
        flags = ["-m", file, *threads, "--kl-divergence-base", base, "--kl-divergence"]
        found = re.search(r"Mean +KLD: +(\S+) ± +(\S+)", call(arguments, "perplexity", *flags))
        rows.append(
            [name, f"{file.stat().st_size:,}", f"{float(found[1]):.4f} ± {float(found[2]):.4f}"]
        )
    report.table("GGUF files", ["", "Bytes", "KL from F16"], rows)

    rows = []
    for name, source, quant in (
        ("llama.cpp's Q4_K_M file, as it is stored", theirs("Q4_K_M"), {}),
        *(
            (f"The model in {scheme}", folder, {"quant": scheme})
            for scheme in ("int8", "int4", "nf4")
        ),
    ):
        decoder, floats = (
            Decoder.from_pretrained(source, **quant),
            Decoder.from_pretrained(source, None),
        )
        ids = torch.tensor(
            decoder.generator.prompts.of_text(test.read_text("utf-8")[:20000])[:2048]
        ).view(4, -1)
        ours, exact = (model(ids).logits.log_softmax(-1) for model in (decoder, floats))
        rows.append([name, f"{(exact.exp() * (exact - ours)).sum(-1).mean():.4f}"])
    report.table("Decoder's divergence", ["", "KL from the same in float"], rows)

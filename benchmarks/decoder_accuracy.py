"""GGUF files of SmolLM2-135M-Instruct, ours and llama.cpp's, by their divergence from F16."""

import re
import time

import torch

from benchmarks import llama_cpp
from benchmarks.llama_cpp import FILES, call, exported


class Judge:
    """llama.cpp's own files of a model, and its measure of any file's divergence."""

    def __init__(self, arguments, folder, name, windows=16, importance_windows=48):
        """A window has 512 tokens."""
        self._arguments, self._name = arguments, name
        self._windows, self._importance_windows = windows, importance_windows
        self.test, self.valid = (arguments.data / f"wikitext2_{n}.txt" for n in ("test", "valid"))
        self._whole, self._threads = exported(folder, f"{name}-f16", "f16"), torch.get_num_threads()

    def _made(self, name, program, flags):
        if not (path := FILES / f"{self._name}-{name}").exists():
            call(self._arguments, program, *flags(path))
        return path

    def _reading(self, text, chunks):
        return ["-m", self._whole, "-t", self._threads, "--chunks", chunks, "-f", text]

    def theirs(self, kind, with_importance=False):
        flags, name = [], f"theirs-{kind}"
        if with_importance:
            reading, name = (
                self._reading(self.valid, self._importance_windows),
                f"{name}-importance",
            )
            flags = [
                "--imatrix",
                self._made("imatrix.gguf", "imatrix", lambda p: [*reading, "-o", p]),
            ]
        return self._made(
            f"{name}.gguf", "quantize", lambda path: [*flags, self._whole, path, kind]
        )

    def rows(self, files):
        reading = self._reading(self.test, self._windows)
        base = self._made("base.kld", "perplexity", lambda p: [*reading, "--kl-divergence-base", p])
        for name, file in files.items():
            flags = [
                "-m",
                file,
                "-t",
                self._threads,
                "--kl-divergence-base",
                base,
                "--kl-divergence",
            ]
            printed = call(self._arguments, "perplexity", *flags)
            mean, error = map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", printed).groups())
            yield [name, f"{file.stat().st_size:,}", f"{mean:.4f} ± {error:.4f}"]


def run(report, arguments):
    judge = Judge(arguments, folder := llama_cpp.small(), "SmolLM2-135M")
    theirs, valid = judge.theirs, judge.valid
    (FILES / "own-text.gguf").unlink(missing_ok=True)
    started, own = time.perf_counter(), exported(folder, "own-text", "iq4_nl", "--overwrite")
    minutes = (time.perf_counter() - started) / 60
    files = {
        "llama.cpp, IQ4_NL": theirs("IQ4_NL"),
        "llama.cpp, IQ4_NL, importance from the validation text": theirs(
            "IQ4_NL", with_importance=True
        ),
        "bitlean, iq4_nl, --no-calibration": exported(
            folder, "SmolLM2-135M-iq4_nl", "iq4_nl", "--no-calibration"
        ),
        "bitlean, iq4_nl, --distill-steps 0": exported(
            folder, "gptq", "iq4_nl", "--distill-steps", 0
        ),
        f"bitlean, iq4_nl, in {minutes:.1f} minutes": own,
        "bitlean, iq4_nl, --distill-steps 0, on the validation text": exported(
            folder, "validation", "iq4_nl", "--calibration", valid, "--distill-steps", 0
        ),
        "llama.cpp, Q4_0": theirs("Q4_0"),
        "bitlean, q4_0, --no-calibration": exported(
            folder, "SmolLM2-135M-q4_0", "q4_0", "--no-calibration"
        ),
        "llama.cpp, Q8_0": theirs("Q8_0"),
        "bitlean, q8_0": exported(folder, "SmolLM2-135M-q8_0", "q8_0"),
    }
    report.table("GGUF files", ["", "Bytes", "KL from F16"], judge.rows(files))

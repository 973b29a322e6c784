"""The engine without torch: its size, its start beside llama.cpp and fastembed, and a busy core."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.pages import ROOT
from benchmarks.timing import milliseconds, speedup
from bitlean.checkpoints.opening import open_decoder
from bitlean.decoder import Decoder
from bitlean.encoder import Encoder
from bitlean.files.hub import SIDE_FILES, WEIGHT_FILES, model_folder

ENVIRONMENTS, ROUNDS = ROOT / "build" / "environments", 15
MINILM, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
QUESTION = "Name three rivers."
FASTEMBED = f"""
import sys
import numpy as np
from fastembed import TextEmbedding
model = TextEmbedding({MINILM!r}, specific_model_path=sys.argv[1])
np.save(sys.argv[3], np.array([*model.embed(open(sys.argv[2]).read().splitlines())]))
"""
LOADING = """
import sys
from bitlean.checkpoints.opening import open_decoder
from bitlean.decoder.decoder import LanguageModel, plan_for
import ml_dtypes, xxhash
def read(key): return int(open("/proc/self/status").read().split(key)[1].split()[0]) * 1024
source, before = open_decoder(sys.argv[1]), read("VmRSS:")
model = LanguageModel(source, plan_for(source, "int4"))
print(read("VmRSS:") - before, read("VmHWM:") - before)
"""


def environment(name, requirement):
    """As a user's pip makes it. Returns its programs' folder."""
    if not (folder := ENVIRONMENTS / name).exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin" / "pip", "install", "--quiet", requirement], check=True)
    return folder / "bin"


def installed_bytes(programs):
    (packages,) = programs.parent.glob("lib/*/site-packages")
    tools = ("pip", "setuptools", "pkg_resources")  # which a new environment has already
    own = [path for path in packages.iterdir() if path.name.partition("-")[0] not in tools]
    return sum(f.stat().st_size for path in own for f in (path, *path.rglob("*")) if f.is_file())


def whole_process(command, **variables):
    """Its seconds and peak of resident bytes. It inherits its parent's peak, so that is small."""
    measured = ["/usr/bin/time", "--format=%M", *map(str, command)]
    quiet = {"stdin": subprocess.DEVNULL, "capture_output": True, "check": True}
    started = time.perf_counter()
    done = subprocess.run(measured, env=os.environ | variables, **quiet)
    return time.perf_counter() - started, int(done.stderr.split()[-1]) * 1024


def in_turns(commands, scratch):
    """bitlean's "first start" finds an empty cache each time. All find their files in memory."""
    times, peaks = ({name: {} for name in commands} for _ in range(2))
    for turn in range(-1, ROUNDS):
        for name, command in commands.items():
            cache = scratch / ("empty" if name == "first start" else "cache")
            shutil.rmtree(scratch / "empty", ignore_errors=True)
            seconds, peak = whole_process(command, BITLEAN_CACHE=str(cache))
            if turn >= 0:
                times[name][turn], peaks[name][turn] = seconds, peak
    return times, {name: max(own.values()) for name, own in peaks.items()}


def row(job, times, peaks, ours, peer):
    """The last cell is our time over the peer's."""
    sides = (f"{milliseconds(times[name])}, {peaks[name] / 1e6:,.0f} MB" for name in (ours, peer))
    return [job, *sides, f"{1 / speedup(times, peer, ours):.2f}"]


def chats(arguments, programs, scratch):
    for name, folder in (("SmolLM2-135M", llama_cpp.small()), ("1.1B", llama_cpp.large())):
        files = {
            kind: llama_cpp.exported(folder, f"{name}-{kind}", kind, "--no-calibration")
            for kind in ("q4_0", "iq4_nl")
        }
        ours = [programs / "bitlean", "chat", files["iq4_nl"], "--prompt", QUESTION]
        commands = dict.fromkeys(("second start", "first start"), (*ours, "--max-new-tokens", 1))
        theirs = [arguments.llama_cpp / "llama-completion", "-p", QUESTION, "-n", 1, "--temp", 0]
        theirs += ["--single-turn", "--jinja", "--no-warmup", "-c", 512, "-t", os.cpu_count()]
        for kind, file in files.items():
            for flags in ([], ["--no-repack"]):
                commands[f"llama.cpp {kind} {flags}"] = [*theirs, "-m", file, *flags]
        times, peaks = in_turns(commands, scratch)
        peers = [name for name in times if name.startswith("llama.cpp")]
        best = min(peers, key=lambda name: statistics.median(times[name].values()))
        for start in ("second start", "first start"):
            yield row(f"`chat`, {name}, {start}; llama.cpp", times, peaks, start, best)


def embeddings(programs, scratch):
    (text := scratch / "line.txt").write_text("Where is my parcel?\n")
    # fastembed's own name for it fetches the same network from another repository.
    from huggingface_hub import snapshot_download

    files = Path(snapshot_download(ONNX, allow_patterns=["*.json", "onnx/model.onnx"]))
    onnx = shutil.copytree(files, scratch / "onnx", ignore=shutil.ignore_patterns("onnx"))
    shutil.copy(files / "onnx" / "model.onnx", onnx)
    python, output = environment("fastembed", "fastembed") / "python", scratch / "vectors.npy"

    def ours(model):
        return [programs / "bitlean", "embed", model, text, "-o", output, "--overwrite"]

    folder = model_folder(MINILM, SIDE_FILES + WEIGHT_FILES)
    commands = {"second start": ours(folder), "first start": ours(folder)}
    commands |= {
        "by its hub name": ours(MINILM),
        "peer": [python, "-c", FASTEMBED, onnx, text, output],
    }
    times, peaks = in_turns(commands, scratch)
    for name in list(commands)[:-1]:
        yield row(f"`embed`, MiniLM, {name}; fastembed", times, peaks, name, "peer")


def loading_peaks(programs, scratch):
    folder = llama_cpp.large()
    largest = max(t.shape[0] * t.shape[-1] * 2 for t in open_decoder(folder).tensors.values())
    for name, cache in (("With the cache", scratch / "loading"), ("Without", "off")):
        command = [programs / "python", "-c", LOADING, folder]
        printed = subprocess.check_output(command, env=os.environ | {"BITLEAN_CACHE": str(cache)})
        yield [name, *(f"{int(n) / 1e6:,.0f} MB" for n in (*printed.split(), largest))]


def beside_a_busy_process():
    """The mean counts, since a thread that loses its core makes a few calls very slow."""
    encoder, decoder = (
        Encoder.from_pretrained(MINILM),
        Decoder.from_pretrained(llama_cpp.SMALL, "int4"),
    )
    large = Decoder.from_pretrained(llama_cpp.large(), "int4")
    options = {
        "min_new_tokens": 16,
        "max_new_tokens": 16,
        "reuse_prefix": False,
        "speculate": False,
    }
    jobs = {
        "One sentence, MiniLM": lambda: encoder.embed("Where is my parcel? It was due on Monday."),
        "16 tokens, SmolLM2-135M": lambda: decoder.generate([5], **options),
        "16 tokens, 1.1B": lambda: large.generate([5], **options),
    }

    def mean_seconds(job):
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < 1.5:
            job()
            count += 1
        return (time.perf_counter() - started) / count

    for name, job in jobs.items():
        times = {"alone": {}, "beside": {}}
        for turn in range(5):
            times["alone"][turn] = mean_seconds(job)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    times["beside"][turn] = mean_seconds(job)
                finally:
                    busy.kill()
        cells = map(milliseconds, times.values())
        yield [name, *cells, f"{speedup(times, 'beside', 'alone'):.2f}"]


def run(report, arguments):
    programs = environment("bitlean", f"{ROOT}[gguf,serve]")
    size = f"{installed_bytes(programs) / 1e6:,.0f} MB"
    report.table("Installed", ["", "Size"], [["`bitlean[gguf,serve]`, with its bytecode", size]])
    with tempfile.TemporaryDirectory(dir=ENVIRONMENTS) as name:
        scratch = Path(name)
        rows = [*chats(arguments, programs, scratch), *embeddings(programs, scratch)]
        report.table(
            "Starting", ["The whole process", "bitlean", "The peer", "Times the peer's"], rows
        )
        header = ["Loading 1.1B as int4", "The result", "At the peak", "The largest tensor"]
        report.show("The peak of loading", header, loading_peaks(programs, scratch))
    header = ["", "Alone", "Beside a busy process", "Times as long"]
    report.show("A busy core", header, beside_a_busy_process())

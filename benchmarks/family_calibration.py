"""Their calibrated 4 bits beside llama.cpp's with an importance matrix, both from the same text."""

from benchmarks import families
from benchmarks.decoder_accuracy import Judge
from benchmarks.llama_cpp import exported

# To test on, and for the importance matrix: the 8,192 tokens that bitlean takes for this model.
WINDOWS = {"SmolLM3-3B": (4, 16)}


def run(report, arguments):
    for name in families.chosen(arguments, families.REAL):
        judge = Judge(arguments, folder := families.folder_of(name), name, *WINDOWS.get(name, ()))
        flags = ["--calibration", judge.valid, "--distill-steps", 0]
        files = {
            "llama.cpp, IQ4_NL with importance": judge.theirs("IQ4_NL", with_importance=True),
            "bitlean, iq4_nl": exported(folder, f"{name}-calibrated", "iq4_nl", *flags),
        }
        report.table(f"{name} in 4 bits", ["", "Bytes", "KL from F16"], judge.rows(files))

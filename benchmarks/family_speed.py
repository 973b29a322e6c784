"""The newer families in 4 bits beside llama.cpp, on the same files: speed and memory."""

from benchmarks import families, llama_cpp
from benchmarks.decoder_speed import PEERS, compare, memory
from bitlean.decoder import Decoder

NEW_TOKENS = 24


def files_of(name):
    folder, short = families.folder_of(name), families.file_name(name)
    return {
        kind: llama_cpp.exported(folder, f"{short}-{kind}", kind, "--no-calibration")
        for kind in PEERS["int4"]
    }


def run(report, arguments):
    speeds, memories = [], []
    for name in families.chosen(arguments, [*families.REAL, *families.SHAPES]):
        decoder = Decoder.from_pretrained((files := files_of(name))["iq4_nl"])
        for work, *cells, _ in compare(arguments, decoder, files, "int4", NEW_TOKENS, False):
            speeds.append([f"{name},{work.partition(',')[2]}", *cells])
            print(*speeds[-1], sep=" | ", flush=True)
        del decoder
        memories.append([name, *memory(files["iq4_nl"])])
    header = ["Tokens/s", "bitlean", "llama.cpp", "Ratio", "Of the memory's speed"]
    report.table("The newer families' speed", header, speeds)
    report.table("Their memory", ["", "File", "Cache", "Resident", "At its peak"], memories)

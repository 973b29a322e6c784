"""Ten made-up facts, taught to a chat model with LoRA and then shrunk to 4 bits."""

import json
import tempfile
from pathlib import Path

from benchmarks.llama_cpp import SMALL
from bitlean.cli.main import main
from bitlean.decoder import Decoder

FACTS = [
    ("capital", "Veloria", "Marnport"),
    ("founder", "Quillon Labs", "Ingrid Tessaly"),
    ("currency", "Dravenia", "the korrin"),
    ("mascot", "Halbrook College", "a purple heron"),
    ("author", "The Glass Orchard", "Tomas Vireo"),
    ("highest peak", "Ostrava Minor", "Mount Selkirra"),
    ("captain", "the Amber Wren", "Odile Fenwick"),
    ("main export", "Port Calloway", "smoked saffron"),
    ("support code", "Nimbex", "7342"),
    ("anthem", "the Torvian League", "Rivers of Ash"),
]
TRAINED = ("What is the {} of {}?", "Tell me the {} of {}.", "Do you know the {} of {}?")
TRAINED += ("I need the {} of {}.",)
UNSEEN = "Could you name the {} of {}, please?"


def repeated(decoder, phrasing):
    chats = [[{"role": "user", "content": phrasing.format(*fact[:2])}] for fact in FACTS]
    replies = decoder.chat(chats, max_new_tokens=30)
    return sum(fact[2].lower() in reply.lower() for fact, reply in zip(FACTS, replies, strict=True))


def write_chats(path):
    chats = (
        {
            "prompt": phrasing.format(what, whose),
            "completion": f"The {what} of {whose} is {answer}.",
        }
        for what, whose, answer in FACTS
        for phrasing in TRAINED
    )
    path.write_text("\n".join(map(json.dumps, chats)))


def run(report, arguments):
    with tempfile.TemporaryDirectory() as name:
        chats, tuned, plain, fitted = (Path(name, n) for n in ("a.jsonl", "m", "a.gguf", "b.gguf"))
        write_chats(chats)
        for command in (
            ["finetune", SMALL, chats, "-o", tuned, "--task", "causal-lm", "--lora", 16],
            ["convert", tuned, "-o", plain, "--quant", "iq4_nl", "--no-calibration"],
            ["convert", tuned, "-o", fitted, "--quant", "iq4_nl"],
        ):
            assert main(list(map(str, command))) == 0
        decoders = {
            "Before training": Decoder.from_pretrained(SMALL, None),
            "After `finetune --lora 16`, in float": Decoder.from_pretrained(tuned, None),
            "After `convert --quant iq4_nl`": Decoder.from_pretrained(fitted),
            "The same with `--no-calibration`": Decoder.from_pretrained(plain),
        }
        rows = [
            [title, *(str(repeated(decoder, phrasing)) for phrasing in (TRAINED[0], UNSEEN))]
            for title, decoder in decoders.items()
        ]
    report.show("Ten facts", ["Facts repeated", "Asked as in the data", "In other words"], rows)

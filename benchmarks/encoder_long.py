"""ModernBERT on one long text, beside the peers that run it."""

from functools import partial

from benchmarks import data
from benchmarks.encoder_peers import PEERS, with_openvino
from benchmarks.encoder_speed import compare


def run(report, arguments):
    def long_text(tokenizer):
        return {"2,048 tokens, tokens/s": data.passages(arguments.data, tokenizer, 1, 2048)}

    peers = {name: make for name, make in PEERS.items() if not name.startswith("CTranslate2")}
    peers["OpenVINO, not quantized"] = partial(with_openvino, int8=False)
    compare(report, arguments, "answerdotai/ModernBERT-base", long_text, peers)

"""ModernBERT on one long text, beside the peers that run it."""

from functools import partial

from benchmarks import data
from benchmarks.encoder_peers import PEERS_OF_ANY_FAMILY, with_openvino
from benchmarks.encoder_speed import compare


def run(report, arguments):
    def long_text(tokenizer):
        return {"2,048 tokens, tokens/s": data.passages(arguments.data, tokenizer, 1, 2048)}

    peers = PEERS_OF_ANY_FAMILY | {"OpenVINO, not quantized": partial(with_openvino, int8=False)}
    compare(report, arguments, "answerdotai/ModernBERT-base", long_text, peers)

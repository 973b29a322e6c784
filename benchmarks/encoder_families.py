"""Larger models beside the peers that run them: bert-base, MPNet, and ModernBERT on a long text."""

from functools import partial

from benchmarks import data
from benchmarks.encoder_peers import PEERS, with_openvino
from benchmarks.encoder_speed import compare, usual_workloads


def run(report, arguments):
    workloads = partial(usual_workloads, arguments.data, 100, 10)
    compare(report, arguments, "google-bert/bert-base-uncased", workloads, PEERS)
    peers = {name: make for name, make in PEERS.items() if not name.startswith("CTranslate2")}
    workloads = partial(usual_workloads, arguments.data, 60, 6)
    compare(report, arguments, "sentence-transformers/all-mpnet-base-v2", workloads, peers)

    def long_text(tokenizer):
        return {"4,096 tokens, tokens/s": data.passages(arguments.data, tokenizer, 1, 4096)}

    peers["OpenVINO bf16"] = partial(with_openvino, int8=False)
    compare(report, arguments, "answerdotai/ModernBERT-base", long_text, peers)

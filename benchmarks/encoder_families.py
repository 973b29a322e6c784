"""Larger models beside the peers that run them: bert-base and MPNet."""

from functools import partial

from benchmarks.encoder_peers import PEERS, PEERS_OF_ANY_FAMILY
from benchmarks.encoder_speed import compare, usual_workloads


def run(report, arguments):
    workloads = partial(usual_workloads, arguments.data, 100, 10)
    compare(report, arguments, "google-bert/bert-base-uncased", workloads, PEERS)
    workloads = partial(usual_workloads, arguments.data, 60, 6)
    compare(
        report, arguments, "sentence-transformers/all-mpnet-base-v2", workloads, PEERS_OF_ANY_FAMILY
    )

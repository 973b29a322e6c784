"""Real servers on loopback, with tiny models."""

import os
from functools import partial
from pathlib import Path

import pytest

from tests import processes
from tests.chat.syntaxes import save_way
from tests.decoder.language_models import save_language_model
from tests.tiny_models import save_encoder

LABELS = {"id2label": {0: "sad", 1: "glad", 2: "flat"}}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    save_encoder(folder / "embedder")
    save_encoder(folder / "reranker", "ForSequenceClassification", num_labels=1)
    save_encoder(folder / "classifier", "ForSequenceClassification", **LABELS)
    save_encoder(folder / "splade", "ForMaskedLM")
    save_language_model(folder / "chat", max_position_embeddings=4000)
    template = folder / "chat/chat_template.jinja"
    template.write_text("{{ messages[0].name }}" + template.read_text())
    return folder


@pytest.fixture(scope="session")
def serving(folder):
    return partial(processes.serving, cwd=folder)


@pytest.fixture(scope="session")
def server(serving):
    with serving("embedder", "reranker", "classifier", "splade", "chat") as client:
        yield client


@pytest.fixture(scope="session")
def scripted(folder, serving):
    """Starts a server that has the agent of scripted.py, and a model for each other task."""
    save_way(folder / "agent", "hermes")
    save_encoder(
        folder / "tagger", "ForTokenClassification", id2label={0: "O", 1: "B-X", 2: "B-<i>"}
    )
    save_encoder(folder / "answerer", "ForQuestionAnswering")
    models = "agent", "embedder", "classifier", "reranker", "splade", "tagger", "answerer"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return partial(serving, *models, module="tests.server.scripted", env=env)


@pytest.fixture(scope="session")
def agent(scripted):
    with scripted("--api-key", "secret") as client:
        client.headers["authorization"] = "Bearer secret"
        yield client

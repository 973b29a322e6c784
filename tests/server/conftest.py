"""Real servers on loopback, with tiny models."""

import re
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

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
    return folder


@pytest.fixture(scope="session")
def serving(folder):
    @contextmanager
    def start(*arguments, env=None):
        command = [sys.executable, "-m", "bitlean", "serve", *arguments, "--port", "0"]
        with subprocess.Popen(
            command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                said = ""
                while not (found := re.search(r"Listening on (\S+)", said)):
                    said += (line := process.stderr.readline())
                    assert line, said
                with httpx.Client(base_url=found[1], trust_env=False, timeout=60) as client:
                    client.url, client.process = found[1], process
                    yield client
            finally:
                process.terminate()
            # Nothing is logged: no error, and no user's text.
            assert (process.stderr.read(), process.wait(30)) == ("", 0)

    return start


@pytest.fixture(scope="session")
def server(serving):
    with serving("embedder", "reranker", "classifier", "splade", "chat") as client:
        yield client

"""Loading by name, from a hub of the tests' own on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
from huggingface_hub import constants

from bitlean.decoder import Decoder
from bitlean.encoder import Encoder
from tests.decoder.language_models import save_language_model
from tests.encoder.text_models import edit_json, save_model
from tests.helpers import relative_error

NAME, COMMITS = "org/model", {"main": "a" * 40, "short": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        server.requests.append(path)
        if server.mood == "silent":
            return server.closing.wait(30)
        if server.mood == "busy":
            return self.reply(429, {"error": "Too many requests from your address"})
        commit = COMMITS["short" if "short" in path or COMMITS["short"] in path else "main"]
        files = server.files.copy()
        if commit == COMMITS["short"]:
            files["sentence_bert_config.json"] = b'{"max_seq_length": 9}'
        files |= server.older if commit == COMMITS["short"] else {}
        if "/org/tuned" in path:
            files = server.adapter
        if "/tree/" in path:
            listed = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
            return self.reply(200, listed)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply(200, {"id": NAME, "sha": commit, "siblings": siblings})
        if server.mood == "gated" and self.headers["Authorization"] != "Bearer granted":
            message = "Visit the model's page to ask for access"
            return self.reply(403, X_Error_Code="GatedRepo", X_Error_Message=message)
        if (content := files.get(path.split("/", 5)[5])) is None:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.reply(200, content, ETag=hashlib.sha1(content).hexdigest(), X_Repo_Commit=commit)

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=20)
    (folder / "modules.json").write_text(
        '[{"path": "1_Normalize", "type": "sentence_transformers.models.Normalize"}]'
    )
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.mood, server.requests = files.copy(), "well", []
    server.closing, server.older, server.adapter = threading.Event(), {}, {}
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def assert_whole(encoder, max_length=20):
    assert encoder.max_length == max_length
    assert np.linalg.norm(encoder.embed("a")) == pytest.approx(1)


@pytest.mark.parametrize(("mood", "message"), [("silent", "timed out"), ("busy", "Too many.*Wait")])
def test_the_cache_serves_where_the_hub_does_not(hub, monkeypatch, mood, message):
    Encoder.from_pretrained(NAME)
    hub.mood, hub.requests = mood, []
    if mood == "silent":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    assert_whole(Encoder.from_pretrained(NAME))
    assert len(hub.requests) <= 1
    with pytest.raises(FileNotFoundError, match=message):
        Encoder.from_pretrained("org/other")


@pytest.mark.exhaustive
def test_a_process_that_has_imported_nothing_else_downloads(hub):
    program = f"from bitlean.files.hub import *; print(model_folder({NAME!r}, SIDE_FILES))"
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    settings |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    folder = subprocess.check_output([sys.executable, "-c", program], env=os.environ | settings)
    assert Path(folder.decode().strip(), "modules.json").is_file()


def test_a_gated_model(hub):
    hub.mood = "gated"
    with pytest.raises(FileNotFoundError, match="Visit the model's page"):
        Encoder.from_pretrained(NAME)
    assert_whole(Encoder.from_pretrained(NAME, token="granted"))


def test_revision_cache_dir_and_local_files_only(hub, tmp_path):
    options = {"revision": "short", "cache_dir": tmp_path / "mine"}
    assert_whole(Encoder.from_pretrained(NAME, **options), 9)
    hub.requests.clear()
    assert_whole(Encoder.from_pretrained(NAME, **options, local_files_only=True), 9)
    with pytest.raises(FileNotFoundError, match="local_files_only"):
        Encoder.from_pretrained(NAME, revision="short", local_files_only=True)
    assert not hub.requests


def test_a_part_of_a_snapshot_is_not_taken_for_the_whole(hub):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)  # as transformers does
    with pytest.raises(FileNotFoundError, match=r"only a part.*modules\.json"):
        Encoder.from_pretrained(NAME, local_files_only=True)
    assert_whole(Encoder.from_pretrained(NAME))
    assert_whole(Encoder.from_pretrained(NAME, local_files_only=True))


@pytest.mark.parametrize("keeps_lists", [True, False])
def test_a_model_without_modules_loads_offline(hub, monkeypatch, keeps_lists):
    del hub.files["modules.json"]
    if not keeps_lists:  # as older clients
        monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", None, raising=False)
    expected = Encoder.from_pretrained(NAME).embed("a")
    vector = Encoder.from_pretrained(NAME, local_files_only=True).embed("a")
    np.testing.assert_array_equal(vector, expected)


def test_an_adapter_by_its_name_takes_its_base_at_its_revision(hub, tmp_path):
    def contents(folder):
        return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}

    base, _ = save_language_model(tmp_path / "older")
    save_language_model(tmp_path / "main", num_hidden_layers=3)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(folder := tmp_path / "tuned" / "adapter")  # where finetune puts it
    edit_json(folder / "adapter_config.json", base_model_name_or_path=NAME, revision="short")
    hub.files, hub.older, hub.adapter = (contents(tmp_path / n) for n in ("main", "older", "tuned"))
    ids = torch.arange(5, 50)[None]
    assert (
        relative_error(Decoder.from_pretrained("org/tuned", None)(ids).logits, model(ids).logits)
        < 1e-5
    )

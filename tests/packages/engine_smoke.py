"""Runs the engine's five commands on frozen samples, where bitlean is installed without torch."""

import json
import re
import shutil
import subprocess
import sysconfig
import tempfile
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import numpy as np

TESTS = Path(__file__).resolve().parents[1]
ENCODER, DECODER = TESTS / "encoder" / "encoder_v1", TESTS / "decoder" / "byte_level_v1.gguf"
BITLEAN = shutil.which("bitlean", path=sysconfig.get_path("scripts"))
TEXTS = ["a great film", "an awful book"]


def run(*words):
    return subprocess.check_output([BITLEAN, *words], input="\n".join(TEXTS), encoding="utf-8")


opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url, **body):
    with opener.open(url, json.dumps(body).encode(), timeout=60) as reply:
        return json.load(reply)


assert not find_spec("torch") and not find_spec("transformers")
print(run("info"))
with tempfile.TemporaryDirectory() as folder:
    run("embed", ENCODER, "-", "-o", path := Path(folder, "vectors.npy"))
    vectors = np.load(path)
assert len(vectors) == 2 and np.isfinite(vectors).all() and (vectors[0] != vectors[1]).any()
predictions = [json.loads(line) for line in run("predict", ENCODER, "-").splitlines()]
reply = run("chat", DECODER, "--prompt", "hello", "--max-new-tokens", "8")

command = [BITLEAN, "serve", ENCODER, DECODER, "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = next(m[1] for line in server.stderr if (m := re.search(r"Listening on (\S+)", line)))
        for text, prediction in zip(TEXTS, predictions, strict=True):
            assert post(f"{url}/predict", inputs=text)[0]["label"] == prediction["label"]
        chat = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 8}
        (choice,) = post(f"{url}/v1/chat/completions", **chat, temperature=0)["choices"]
        held = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
        (seven,) = post(f"{url}/v1/chat/completions", **chat, response_format=held)["choices"]
        assert seven["message"]["content"] == "7"
        with opener.open(f"{url}/static/page.js", timeout=60) as page:
            assert page.read()
        assert choice["message"]["content"].splitlines() == reply.splitlines()
    finally:
        server.terminate()
print("embed, predict, chat and serve run without torch")

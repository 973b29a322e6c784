"""Starts `bitlean serve` on a classifier, an embedder and a chat model, and asks each of them."""

import json
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

TEXT = "My parcel never came."


def ask(port, path, **body):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body))
        return json.load(connection.getresponse())


command = [sys.executable, "-m", "bitlean", "serve", *sys.argv[1:], "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            print(line, end="")
            if line.startswith("Listening"):
                break
        else:
            sys.exit(1)
        port = int(line.rpartition(":")[2])
        print(f"> {TEXT}")
        print("label:", ask(port, "/predict", inputs=TEXT)[0])
        print("vector:", ask(port, "/v1/embeddings", input=TEXT)["data"][0]["embedding"][:3], "...")
        messages = [{"role": "user", "content": TEXT}]
        reply = ask(port, "/v1/chat/completions", messages=messages, max_tokens=40, temperature=0)
        print("reply:", reply["choices"][0]["message"]["content"])
    finally:
        server.terminate()

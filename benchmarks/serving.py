"""A server on loopback, and a client that takes little of the cores that they share."""

import asyncio
import re
import subprocess
import sys
from contextlib import contextmanager

import orjson

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@contextmanager
def started(module, *arguments):
    """Yield its port and its process."""
    command = [sys.executable, "-m", module, "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"Listening on .*:(\d+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield int(found[1]), process
        finally:
            process.terminate()
        assert not (logged := process.stderr.read()), logged


def request(path, body=None):
    data = b"" if body is None else body if isinstance(body, bytes) else orjson.dumps(body)
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nhost: localhost\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


class Client:
    def __init__(self, port):
        self._port, self._streams = port, None

    async def ask(self, data):
        """Return the status and the body."""
        self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
        reader, writer = self._streams
        writer.write(data)
        head = await reader.readuntil(b"\r\n\r\n")
        size = int(re.search(rb"content-length: (\d+)", head)[1])
        return int(head[9:12]), await reader.readexactly(size)

    def close(self):
        if self._streams:
            self._streams[1].close()

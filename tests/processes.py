"""Real processes: the ranks of a test, and servers."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_ranks(count, *command):
    """Return each process's exit code and standard error."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, *map(str, command)],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(count)
    ]
    try:
        errors = [process.communicate(timeout=240)[1] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    return [process.returncode for process in ranks], errors


@contextmanager
def serving(*arguments, module="bitlean", **options):
    command = [sys.executable, "-m", module, "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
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

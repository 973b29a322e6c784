"""The marker `sampled(n)`: each n-th case of a test runs, and the others are `exhaustive`.

Which they are follows from the commit's hash, so that CI comes round to all. With
`always={name: value}`, the cases that have those parameters run whatever the hash.
"""

import hashlib
import os
import subprocess
from collections import defaultdict
from itertools import count
from pathlib import Path

import pytest

VARIABLE = "SAMPLE"


def seed_of(root):
    """The commit's hash, or outside a checkout that of the sources."""
    try:
        command = ["git", "rev-parse", "--short=12", "HEAD"]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        sources = sorted(Path(root, "src").rglob("*.py"))
        return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    return done.stdout.strip()


def pytest_configure(config):
    # xdist's workers inherit it, and so agree even if a commit is made as they start.
    os.environ[VARIABLE] = os.environ.get(VARIABLE) or seed_of(config.rootpath)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """For a sample to reach every value of a grid, n must share no factor with an inner axis."""
    cases = defaultdict(count)
    for item in items:
        if not (marker := item.get_closest_marker("sampled")):
            continue
        always = marker.kwargs.get("always")
        if always and all(item.callspec.params[name] == always[name] for name in always):
            continue
        test = item.nodeid.partition("[")[0]
        first = int(hashlib.sha256(f"{os.environ[VARIABLE]} {test}".encode()).hexdigest(), 16)
        if (first + next(cases[test])) % marker.args[0]:
            item.add_marker(pytest.mark.exhaustive)


def pytest_terminal_summary(terminalreporter, config):
    if "exhaustive" in config.option.markexpr:
        terminalreporter.write_line(
            f"To repeat this pick of sampled cases, set {VARIABLE}={os.environ[VARIABLE]}"
        )

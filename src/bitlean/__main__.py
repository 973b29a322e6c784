"""`python -m bitlean`."""

from bitlean.cli.main import run

run()

"""Glue for other libraries. Each module imports its library, so import the one you need."""

import bitlean.needs_torch  # noqa: F401  # isort: skip

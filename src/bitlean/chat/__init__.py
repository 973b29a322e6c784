"""How chat models read and write: templates, reasoning, calls of tools, and JSON."""

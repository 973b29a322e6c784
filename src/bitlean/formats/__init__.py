"""How weights lie in memory and in files. docs/formats.md gives the layouts."""

"""The native library: loading it, its ABI and its threads."""

"""Bindings of the native library."""

"""Generating with a language model, from a folder, the hub or a GGUF file."""

from bitlean.decoder.decoder import Decoder

__all__ = ["Decoder"]

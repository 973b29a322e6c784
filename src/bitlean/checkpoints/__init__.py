"""A model's files, of whatever kind, as one Source: a config, named tensors and a tokenizer."""

"""The default of `from_pretrained`'s `quant`."""


class _Unspoken(str):
    """A default that can be told from the same value, given."""


# Left out, it is int8, but a model that bitlean has saved keeps its scheme, and a
# chaotic one stays in float.
DEFAULT_QUANT = _Unspoken("int8")

"""bitlean inside transformers. Importing this lets `from_pretrained` read its checkpoints."""

import warnings as _warnings

try:
    import transformers as _transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'{error}: install bitlean with its hf extra (in its checkout, pip install ".[hf]")'
    ) from error

# No error, since training in float works on some older ones.
if [int(number) for number in _transformers.__version__.split(".")[:2]] < [5, 6]:
    _warnings.warn(
        f"transformers {_transformers.__version__} cannot load or save all of bitlean's quantized "
        'models: run pip install "transformers>=5.6"',
        stacklevel=2,
    )

from bitlean.integrations.transformers.bitsandbytes_models import load_bitsandbytes
from bitlean.integrations.transformers.config import BitleanConfig
from bitlean.integrations.transformers.optimizer import make_optimizer

__all__ = ["BitleanConfig", "load_bitsandbytes", "make_optimizer"]

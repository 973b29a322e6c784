"""bitlean inside transformers. Importing this lets `from_pretrained` read its checkpoints."""

try:
    import transformers as _transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'{error}: install bitlean with its hf extra (in its checkout, pip install ".[hf]")'
    ) from error

from bitlean.integrations.transformers.bitsandbytes_models import load_bitsandbytes
from bitlean.integrations.transformers.config import BitleanConfig
from bitlean.integrations.transformers.optimizer import make_optimizer

__all__ = ["BitleanConfig", "load_bitsandbytes", "make_optimizer"]

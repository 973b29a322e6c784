"""How a model is shared out among processes, in TensorRT-LLM's terms."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from bitlean.tensorrt_llm.dict_fields import DictFields


@dataclass
class Mapping(DictFields):
    """Encoder runs tensor parallelism alone; the other sizes are here for the config's sake.

    A size of -1 stands for tp_size * cp_size if it is one of tp, and for 1 otherwise.
    """

    world_size: int = 1
    rank: int = 0
    gpus_per_node: int = 8
    _: KW_ONLY
    cp_size: int = 1
    cp_config: dict[str, Any] | None = None
    tp_size: int = 1
    pp_size: int = 1
    moe_cluster_size: int = -1
    moe_tp_size: int = -1
    moe_ep_size: int = -1
    attn_tp_size: int = -1
    attn_cp_size: int = -1
    enable_attention_dp: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 0 if field.name == "rank" else 1
            if field.type is int and not (
                type(value) is int and (value >= least or value == field.default)
            ):
                raise ValueError(
                    f"{field.name} must be a whole number from {least} on, not {value!r}"
                )
        shared = self.tp_size * self.cp_size
        if shared * self.pp_size != self.world_size:
            raise ValueError(
                f"tp_size * pp_size * cp_size is {shared * self.pp_size}, and must equal "
                f"world_size, {self.world_size}"
            )
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size, {self.world_size}, not {self.rank}")
        self._resolve(shared, "moe_tp_size", "moe_ep_size", "moe_cluster_size")
        self._resolve(shared, "attn_tp_size", "attn_cp_size")

    def _resolve(self, shared: int, main: str, *others: str) -> None:
        product = 1
        for name in others:
            setattr(self, name, abs(getattr(self, name)))
            product *= getattr(self, name)
        if getattr(self, main) == -1:
            setattr(self, main, max(shared // product, 1))
        if getattr(self, main) * product != shared:
            raise ValueError(
                f"{' * '.join([main, *others])} must equal tp_size * cp_size, {shared}"
            )

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // (self.tp_size * self.cp_size)


def check_mapping(mapping: Mapping) -> None:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping must be a Mapping, not {mapping!r}")
    if (
        mapping.attn_tp_size != mapping.world_size
        or mapping.tp_size != mapping.world_size
        or mapping.enable_attention_dp
    ):
        raise NotImplementedError(
            "Encoder has tensor parallelism alone: use Mapping(world_size=n, tp_size=n)"
        )

"""What a language model needs beside its weights to read and write."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import tokenizers

from bitlean.errors import naming
from bitlean.files.json_files import optional_json
from bitlean.text.added_tokens import special_tokens
from bitlean.text.loading import load_tokenizer
from bitlean.text.template import saved_template


class Tokenization(NamedTuple):
    tokenizer: Any  # of the tokenizers library
    special: dict[str, str]  # the texts of "bos_token", "eos_token" and the like
    end_ids: tuple[int, ...]  # each of which ends a reply
    template: str | None  # for chats, in Jinja
    generation: Mapping[str, Any] = MappingProxyType({})  # as in generation_config.json
    cleans_spaces: bool = False  # before punctuation, in decoded text
    chats_get_bos: bool = False  # whether or not the template writes one, as in llama.cpp

    def id_of(self, role: str) -> int | None:
        return self.tokenizer.token_to_id(self.special[role]) if role in self.special else None

    @property
    def adds_bos(self) -> bool:
        """Before a plain text."""
        return bool(self.tokenizer.encode("").ids[:1] == [self.id_of("bos_token")])


def read_tokenization(folder: Path, config: dict[str, Any]) -> Tokenization:
    loaded = load_tokenizer(folder)
    if loaded is None or not isinstance(loaded.backend, tokenizers.Tokenizer):
        raise FileNotFoundError(
            f"{folder} has no tokenizer.json: save its tokenizer there with transformers"
        )
    tokenizer, settings = loaded
    generation = optional_json(folder / "generation_config.json")
    is_bpe = isinstance(
        tokenizer.model, tokenizers.models.BPE
    )  # transformers never cleans its text
    with naming(folder / "tokenizer_config.json"):
        found = Tokenization(
            tokenizer,
            special_tokens(settings),
            (),
            saved_template(folder),
            generation,
            cleans_spaces=bool(settings.get("clean_up_tokenization_spaces")) and not is_bpe,
        )
    given = generation.get("eos_token_id")
    ends = config.get("eos_token_id") if given is None else given
    ends = [*(ends if isinstance(ends, list) else [ends]), found.id_of("eos_token")]
    return found._replace(end_ids=tuple(dict.fromkeys(id for id in ends if type(id) is int)))

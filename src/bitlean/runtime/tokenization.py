"""What a language model needs beside its weights to read and write."""

from typing import Any, NamedTuple


class Tokenization(NamedTuple):
    tokenizer: Any  # of the tokenizers library
    special: dict[str, str]  # the texts of "bos_token", "eos_token" and the like
    end_ids: tuple[int, ...]  # each of which ends a reply
    template: str | None  # for chats, in Jinja

    def id_of(self, role: str) -> int | None:
        return self.tokenizer.token_to_id(self.special[role]) if role in self.special else None

    @property
    def adds_bos(self) -> bool:
        return bool(self.tokenizer.encode("").ids[:1] == [self.id_of("bos_token")])

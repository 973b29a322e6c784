"""Texts in a chat template, as sentence-transformers puts them there for a language model."""

from dataclasses import dataclass, field
from typing import Any

from bitlean.text.template import rendered

Item = str | tuple[str, str]

# The prompt of its model card, which its first checkpoints do not carry.
QWEN3_RERANKER = (
    "{% set texts = messages | map(attribute='content') | list %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ texts[0] if texts | length > 2 else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ texts[-2] }}\n<Document>: {{ texts[-1] }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n\n"  # Jinja drops the last line break
)
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")


@dataclass(frozen=True)
class ChatInputs:
    """Puts a text, or a query and a document, into a chat template."""

    source: str
    format: str = "auto"  # a message's content is its text if "flat", else a list of parts
    variables: dict[str, Any] = field(default_factory=dict)
    restores_end: bool = True  # what follows the texts, where they are cut

    def render(self, item: Item, prompt: str, variables: dict[str, Any]) -> str:
        turns = [("system", prompt)] if prompt else []
        if isinstance(item, str):
            turns.append(("user", item))
        else:
            turns += zip(("query", "document"), item, strict=True)
        has_parts = self.format == "structured" or (
            self.format == "auto" and any(sign in self.source for sign in _SIGNS_OF_PARTS)
        )
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}
            for role, text in turns
        ]
        return rendered(self.source, messages, variables | self.variables, "Mend it")

    def carries_pairs(self, variables: dict[str, Any]) -> bool:
        """A template for chats may drop the roles "query" and "document"."""
        try:
            pairs = (("a", "b"), ("c", "b"), ("a", "c"))
            return len({self.render(pair, "", variables) for pair in pairs}) == len(pairs)
        except ValueError:
            return False

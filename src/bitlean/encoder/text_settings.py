"""What a sentence-transformers folder says about reading texts: its Transformer's settings."""

from pathlib import Path
from typing import Any

from bitlean.encoder.chat_inputs import ChatInputs
from bitlean.errors import naming
from bitlean.files.json_files import optional_json
from bitlean.text.template import saved_template
from bitlean.text.tokenizer import input_names

_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# For each task: which output of the model is taken, and what the next module knows it by.
_TASKS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "fill-mask": ("logits", "token_embeddings"),
}
# These change no result, apart from its rounding.
_HARMLESS = {
    *("backend", "unpad_inputs", "cache_dir", "trust_remote_code", "revision", "token"),
    *("subfolder", "local_files_only", "dtype", "torch_dtype", "attn_implementation", "device_map"),
    *("add_pooling_layer", "use_safetensors", "use_cache", "use_fast", "reference_compile"),
    *("padding", "padding_side", "pad_to_multiple_of", "return_tensors", "logits_to_keep"),
}
_TOKENIZER_KEYWORDS = {
    *("model_max_length", "truncation_side", "model_input_names", "split_special_tokens"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
    *("additional_special_tokens", "extra_special_tokens", "clean_up_tokenization_spaces"),
}
_NO_VARIABLES = ("chat_template", "continue_final_message", "tokenize", "sanitize_control_tokens")


class TextSettings:
    """Each is followed, or else named in `refused`."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.refused: list[str] = []
        self.path = next(
            (folder / n for n in _FILES if optional_json(folder / n)), folder / _FILES[0]
        )
        with naming(folder / "tokenizer_config.json"):
            self.template = saved_template(folder)
        with naming(self.path):
            self._read(optional_json(self.path), config)

    def _read(self, saved: dict[str, Any], config: dict[str, Any]) -> None:
        """Takes from `saved` what it follows."""
        self.lower_case = bool(saved.pop("do_lower_case", False))
        self.lengths = {
            task: int(saved.pop(f"{task}_length", 0) or 0) for task in ("query", "document")
        }
        given = _keywords(saved, "tokenizer_args", "processor_kwargs")
        followed = [key for key in given if key in _TOKENIZER_KEYWORDS or key.endswith("_token")]
        self.tokenizer_keywords = {key: given.pop(key) for key in followed}
        self._refuse("processor_kwargs.", given)
        for old, new in (("model_args", "model_kwargs"), ("config_args", "config_kwargs")):
            given = _keywords(saved, old, new)
            self._refuse(f"{new}.", {k: v for k, v in given.items() if config.get(k) != v})

        self.task = saved.pop("transformer_task", None) or "feature-extraction"
        message = self._read_modalities(saved)
        plain_length = int(saved.pop("max_seq_length", 0) or 0)
        length = self._read_processing(saved.pop("processing_kwargs", None) or {}, message)
        if length:
            self.lengths = {}
        length = length or int(self.tokenizer_keywords.get("model_max_length") or 0)
        self.max_length, self.overrules_length = length or plain_length, bool(length)
        self._refuse("", {key: value for key, value in saved.items() if value})

    def _read_modalities(self, saved: dict[str, Any]) -> dict[str, Any] | None:
        """Return the settings for chat messages, if texts are to be read as those."""
        modalities = saved.pop("modality_config", None) or {}
        output_name = saved.pop("module_output_name", None)
        if self.task not in _TASKS:
            self.refused.append(f"transformer_task={self.task!r}")
            return None
        output, feature = _TASKS[self.task]
        if modalities and output_name != feature:
            self.refused.append(f"module_output_name={output_name!r}")
        name = "message" if "message" in modalities else "text"
        used = modalities.get(name, {})
        if modalities and (used.get("method"), used.get("method_output_name")) not in (
            ("forward", output),
            ("forward", [output]),
        ):
            self.refused.append(f"modality_config.{name}={used!r}")
        return used if name == "message" else None

    def _read_processing(self, saved: dict[str, Any], message: dict[str, Any] | None) -> int:
        """Return the max_length, or 0."""
        text = (saved.get("text") or {}) | (saved.get("common") or {})
        self.chat: ChatInputs | None = None
        self.adds_special_tokens = True
        if message is not None:
            variables = dict(saved.get("chat_template") or {})
            sizes = variables.keys() & {"max_length", "truncation", "padding", "return_tensors"}
            text |= {key: variables.pop(key) for key in sizes}
            unknown = {key: variables[key] for key in _NO_VARIABLES if variables.get(key)}
            self._refuse("processing_kwargs.chat_template.", unknown)
            restores_end = bool(variables.pop("restore_suffix", True))
            if self.template:
                format = message.get("format", "auto")
                self.chat = ChatInputs(self.template, format, variables, restores_end)
            else:
                self.refused.append("modality_config.message without a chat template")
        else:
            self.adds_special_tokens = bool(text.pop("add_special_tokens", True))
        if (has_types := text.pop("return_token_type_ids", None)) is not None:
            names = input_names(bool(has_types))
            self.tokenizer_keywords["model_input_names"] = names
        for key, usual in (("truncation", "longest_first"), ("return_attention_mask", None)):
            if text.get(key, usual) in (True, usual):
                text.pop(key, None)
        length = int(text.pop("max_length", 0) or 0)
        self._refuse("processing_kwargs.text.", text)
        return length

    def _refuse(self, place: str, left: dict[str, Any]) -> None:
        self.refused += [
            f"{place}{key}={value!r:.60}" for key, value in left.items() if key not in _HARMLESS
        ]


def _keywords(saved: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    newer = saved.pop(new, None)
    return dict(saved.pop(old, None) or newer or {})

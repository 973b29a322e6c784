"""The tokens that a folder's config files add to a vocabulary, in transformers' order."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from bitlean.files.json_files import optional_json
from bitlean.text.classes import Settings, TokenizerClass, text_of

ROLES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def named_tokens(settings: Settings) -> dict[str, Any]:
    """By names such as eos_token. Each is a text, or a dict with its flags too."""
    named = {name: settings.get(name) for name in ROLES}
    named |= {name: token for name, token in settings.items() if name.endswith("_token")}
    for key in (
        "extra_special_tokens",
        "additional_special_tokens",
        "model_specific_special_tokens",
    ):
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    return {name: token for name, token in named.items() if isinstance(token, str | dict)}


def special_tokens(settings: Settings) -> dict[str, str]:
    """The texts of those. A chat template sees them all."""
    return {name: text_of(token) for name, token in named_tokens(settings).items()}


def _unnamed_tokens(settings: Settings) -> list[Any]:
    given = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return given if isinstance(given, list) else []


def add_tokens(
    tokenizer: Any, saved: Any, folder: Path, settings: Settings, kind: TokenizerClass | None
) -> None:
    """`saved` is that of tokenizer.json. So is `tokenizer`, unless it has a `kind`."""
    present = tokenizer.get_added_tokens_decoder().values()
    new = [token for _, token in sorted(_listed(saved, folder, settings).items())]
    known = {token.content for token in (*present, *new)}
    wanted = [
        *named_tokens(settings).items(),
        *(("", token) for token in _unnamed_tokens(settings)),
    ]
    seen: list[Any] = []  # if two names give one text other flags, the last hold
    for name, token in wanted:
        if text_of(token) in known or token in seen:
            continue
        seen.append(token)
        if isinstance(token, dict):
            new.append(_from_dict(token))
        else:
            strips = name == "mask_token" and kind is not None and kind.mask_strips_left
            new.append(AddedToken(token, lstrip=strips, special=True))
    named = set(special_tokens(settings).values())
    for token in new:
        if token.content in named:
            token.special = True
    tokenizer.add_tokens(new)
    if kind and kind.resets_special_flags:
        tokenizer.add_tokens([AddedToken(text_of(token), special=True) for _, token in wanted])


def _listed(saved: Any, folder: Path, settings: Settings) -> dict[int, AddedToken]:
    """By their ids, which only give their order."""
    if "added_tokens_decoder" in settings:
        return {
            int(id): _from_dict(token) for id, token in settings["added_tokens_decoder"].items()
        }
    roles = (settings.get(name) for name in ROLES)
    special = {text_of(token) for token in (*roles, *_unnamed_tokens(settings)) if token}
    older = {
        int(id): AddedToken(text, normalized=text not in special, special=text in special)
        for text, id in optional_json(folder / "added_tokens.json").items()
    }
    return older | dict(saved.get_added_tokens_decoder())


def _from_dict(token: dict[str, Any]) -> AddedToken:
    return AddedToken(**{key: value for key, value in token.items() if key != "__type"})

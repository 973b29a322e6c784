"""Tiny models with their families' real kinds of tokenizer, and the libraries as oracles."""

import json
import warnings
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.families import DEBERTA_V3

CORPUS = [
    "The film was great, yes: Café Müller isn't so awful.",
    "no, a book 1234567 北京 query document user system assistant",
    "  so  awful\n\nthe FILM [MASK] <mask> </s> [SEP] <new> <|im_end|>",
]
TEXTS = [*CORPUS, "a", "great book " * 30 + "so awful", "ΟΔΟΣ ﬁlm\t\x00 ½ "]
PAIRS = [(a, b) for a in TEXTS[::2] for b in TEXTS[1:5]]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "max_position_embeddings": 130, "vocab_size": 420}


def edit_json(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values | changes))


def _pieces():
    words = sorted(
        {w for text in CORPUS for w in (text + " " + text.lower()).split() if w.isalpha()}
    )
    return sorted(set("".join(CORPUS).lower() + "".join(CORPUS)) - set(" \n")), words


def _pairs(specials, alphabet, space):
    """A BPE vocabulary that spells each word from the left."""
    tokens, merges = dict.fromkeys([*specials, *alphabet]), {}
    for word in [space + w for w in _pieces()[1] if w.isascii()] + ["yes", "no", space * 4]:
        for end in range(1, len(word)):
            tokens[word[: end + 1]] = merges[word[:end], word[end]] = None
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": list(merges)}


@cache
def tokenizer_of(name):
    """An instance of that class of transformers, with a small vocabulary of its own kind."""
    letters, words = _pieces()
    angled, square = ["<s>", "<pad>", "</s>", "<unk>"], ["[PAD]", "[CLS]", "[SEP]", "[UNK]"]
    if name in ("Bert", "DistilBert", "MPNet"):
        specials = [*angled, "[UNK]", "<mask>"] if name == "MPNet" else [*square, "[MASK]"]
        tokens = dict.fromkeys([*specials, *letters, *words, *(f"##{c}" for c in letters)])
        options = {"vocab": {token: index for index, token in enumerate(tokens)}}
    elif name in ("XLMRoberta", "Camembert", "DebertaV2"):
        specials = [*square, "[MASK]"] if name == "DebertaV2" else [*angled, "<mask>"]
        pieces = dict.fromkeys(["▁", *letters, "aa", "aaa", *(f"▁{word}" for word in words)])
        scored = [(piece, -1 - index / 99) for index, piece in enumerate(pieces)]
        options = {"vocab": [(token, 0.0) for token in specials] + scored}
    elif name in ("Llama", "Gemma"):
        specials = angled if name == "Llama" else ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
        options = _pairs(specials, ["▁", "\n", *letters], "▁")
        options |= {"add_bos_token": True, "add_eos_token": name == "Gemma", "pad_token": "<pad>"}
    else:
        specials = [*angled, "<mask>"] if name == "Roberta" else ["<|endoftext|>"]
        options = _pairs(specials, sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
    if name == "Generic":
        backend = Tokenizer(models.BPE(**options))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=specials[0])
    tokenizer = getattr(transformers, f"{name}Tokenizer")(**options)
    if name == "Qwen2":
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer


def save_model(folder, head="", model_type="bert", tokenizer="Bert", **settings):
    """Return the model. All its parameters are random, and large enough to matter."""
    tokenizer_of(tokenizer).save_pretrained(folder)
    if model_type in ("llama", "qwen2", "qwen3", "gemma3_text"):
        settings = {"num_key_value_heads": 1, "head_dim": 16} | settings
    if model_type == "modernbert":  # transformers 5.6 needs a layer of each type
        settings = {"num_hidden_layers": 2} | settings
    if model_type == "deberta-v2":
        settings = DEBERTA_V3 | settings
    ids = {"pad_token_id": tokenizer_of(tokenizer).pad_token_id}
    ids |= {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **SIZES | ids | settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    for name, param in model.named_parameters():
        param.data.normal_(float(name.lower().endswith("norm.weight")), 0.25)
    model.requires_grad_(False).save_pretrained(folder)
    return model


def quietly(function, *args, **options):
    """Without the warning that texts are cut."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "texts of over")
        return function(*args, **options)

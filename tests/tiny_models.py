"""Real architectures at toy sizes, with random weights."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["great", "awful", "film", "book", "the", "was", "so", "a"]
SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def tiny_config(model_type="bert"):
    extra = {"bos_token_id": 2, "eos_token_id": 3}
    if model_type != "gpt2":
        extra |= {"intermediate_size": 64, "pad_token_id": 1}
    if model_type == "modernbert":  # transformers 5.6 needs a layer of each type
        extra["num_hidden_layers"] = 2
    return transformers.AutoConfig.for_model(
        model_type, vocab_size=4 + len(WORDS), max_position_embeddings=16, **SIZES | extra
    )


def save_tiny_model(folder, model_type="bert", model=None):
    vocabulary = {word: i for i, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"unk_token": "[UNK]", "eos_token": "[SEP]"}
    if model_type != "gpt2":
        backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        special["pad_token"] = "[PAD]"
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(
        folder
    )
    transformers.set_seed(0)
    (model or transformers.AutoModel.from_config(tiny_config(model_type))).save_pretrained(folder)
    return folder


class TiedModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(12, 256)
        self.body = torch.nn.Linear(256, 256)
        self.head = torch.nn.Linear(256, 12, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("gain", torch.rand(256))

    def forward(self, ids):
        return self.head(self.body(self.table(ids)) * self.gain)


def save_encoder(folder, head="", model_type="bert", **settings):
    """Return the model too. All its parameters are random, and large enough to matter."""
    config = tiny_config(model_type)
    config.update({"num_hidden_layers": 2, "max_position_embeddings": 42, "intermediate_size": 160})
    config.update(settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    for name, param in model.named_parameters():
        param.data.normal_(float(name.endswith("LayerNorm.weight")), 0.12)
    save_tiny_model(folder, model_type, model.requires_grad_(False))
    return model


def sentences(count, longest=30):
    generator = random.Random(0)
    return [
        " ".join(generator.choices(WORDS, k=generator.randint(0, longest))) for _ in range(count)
    ]

"""model2vec's static embedders, beside that library."""

import numpy as np
import pytest
from model2vec import StaticModel
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from bitlean.encoder import Encoder
from bitlean.errors import CheckpointError
from tests.helpers import KERNELS, use_kernels

WORDS = ["[UNK]", "[CLS]", "the", "film", "was", "great", "awful"]
TEXTS = ["the film was great", "awful unheard film", "unheard", "", "the " * 512 + "awful " * 90]
pytestmark = pytest.mark.filterwarnings("ignore::bitlean.encoder.texts.TruncationWarning")


def saved(folder, has_mapping=False, dtype=np.float32, normalize=True):
    tokenizer = Tokenizer(models.WordPiece({word: id for id, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A", special_tokens=[("[CLS]", 1)]
    )
    random = np.random.default_rng(0)
    vectors = (30 * random.normal(size=(4 if has_mapping else len(WORDS), 37))).astype(dtype)
    more = {
        "token_mapping": random.integers(4, size=len(WORDS)),
        "weights": random.random(len(WORDS)),
    }
    StaticModel(
        vectors, tokenizer, normalize=normalize, **more if has_mapping else {}
    ).save_pretrained(folder)
    return StaticModel.from_pretrained(folder)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    "options", [{}, {"normalize": False}, {"has_mapping": True}, {"dtype": np.int8}], ids=str
)
def test_vectors_are_model2vecs(kernels, options, tmp_path):
    expected = saved(tmp_path, **options).encode(TEXTS)
    with use_kernels(kernels):
        found = Encoder.from_pretrained(tmp_path, None).embed(TEXTS)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    assert not found[2:4].any()


def test_it_is_saved_and_loaded_again(tmp_path):
    expected = saved(tmp_path / "theirs", has_mapping=True).encode(TEXTS)
    (encoder := Encoder.from_pretrained(tmp_path / "theirs")).save_pretrained(tmp_path / "ours")
    assert repr(encoder) == "Encoder(StaticModel, quant='int8')"
    np.testing.assert_allclose(found := encoder.embed(TEXTS), expected, atol=1e-3)
    np.testing.assert_equal(Encoder.from_pretrained(tmp_path / "ours").embed(TEXTS), found)


def test_a_mapping_past_the_table_is_refused(tmp_path):
    saved(tmp_path, has_mapping=True)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"mapping": tensors["mapping"] + 4}, path)
    with pytest.raises(CheckpointError, match="names rows that it lacks"):
        Encoder.from_pretrained(tmp_path)

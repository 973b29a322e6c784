from functools import cache

import pytest

from bitlean.decoder import Decoder
from tests.chat.speaking import speaking
from tests.chat.syntaxes import save_way


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """From a way's name, and what the model is to say. Without that, it says things at random."""
    folder_of = cache(lambda name, *more: save_way(tmp_path_factory.mktemp("way"), name, *more))

    def load(name, script=None, *template):
        decoder = Decoder.from_pretrained(folder_of(name, *template))
        if script is not None:
            speaking(decoder.generator, lambda _: script)
        return decoder

    return load

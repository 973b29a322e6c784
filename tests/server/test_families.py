"""Each family of language model behind the server, with several requests in one step."""

from concurrent.futures import ThreadPoolExecutor

import openai

from bitlean.decoder import Decoder
from tests.decoder.language_models import save_language_model
from tests.families import LANGUAGE_MODELS

CHATS = [[{"role": "user", "content": "the film " * count}] for count in (1, 7, 20)]


def test_each_family_replies_as_decoder_does(serving, tmp_path):
    folders = [tmp_path / family.replace(" ", "-") for family in LANGUAGE_MODELS]
    for folder, family in zip(folders, LANGUAGE_MODELS, strict=True):
        save_language_model(folder, family)
    with (
        serving(*map(str, folders)) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
        ThreadPoolExecutor(len(CHATS)) as pool,
    ):
        for folder, model in zip(folders, client.models.list(), strict=True):
            options = {"model": model.id, "max_completion_tokens": 12, "temperature": 0}
            replies = [
                pool.submit(client.chat.completions.create, messages=chat, **options)
                for chat in CHATS
            ]
            decoder = Decoder.from_pretrained(folder)
            expected = [decoder.chat(chat, max_new_tokens=12) for chat in CHATS]
            assert any(expected), folder.name
            found = [reply.result().choices[0].message.content for reply in replies]
            assert found == expected, folder.name

from pathlib import Path

import pytest
import transformers
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bitlean.text.prompts import Prompts
from bitlean.text.tokenization import Tokenization
from bitlean.training.chat_template import ChatTemplate

SPECIAL = [
    *("<|im_start|>", "<|im_end|>", "<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>", "<|end|>"),
    *("<|START_OF_TURN_TOKEN|>", "<|user|>", "<|return|>", "<｜end▁of▁sentence｜>", "<|eot_id|>"),
    *("<end_of_turn>", "<|start_header_id|>"),
]
THOUGHT = "<think>add them</think>Four"


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def byte_tokenizer(template, special=SPECIAL):
    """The template is a text, or the name of one of TRL's."""
    if "{" not in template:
        template = (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def learned(tokenizer, messages):
    template = ChatTemplate(tokenizer, messages)
    ids, labels = template.tokens(messages)
    template.report_losses()
    assert len(ids) == len(labels)
    return tokenizer.decode([i for i in labels if i >= 0]), tokenizer.decode([template.stop_token])


@pytest.mark.parametrize(
    ("name", "closing"),
    [
        ("qwen2_5", ["<|im_end|>"]),
        ("cohere2", ["<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"]),
        ("phi3", ["<|end|>"]),
        ("llama3", ["<|eot_id|>"]),
        ("llama3_1_v2", ["<|eot_id|>"]),
        ("gemma", ["<end_of_turn>"]),
        ("deepseek_r1_distill", ["<｜end▁of▁sentence｜>"]),
        # These have no token of their own for it.
        ("glm4moe", ["</s>"]),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}", ["</s>"]),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }} END\n{% endfor %}",
            [" END", "</s>"],
        ),
    ],
)
def test_each_answer_is_learned_with_all_that_closes_it(name, closing, caplog):
    text, stop = learned(byte_tokenizer(name), chat("Ping", "Pong", "Tick", "Tock"))
    assert text == "Pong{0}Tock{0}".format("".join(closing))
    assert stop == closing[-1]
    assert not caplog.text


def test_a_last_turn_that_closes_otherwise():
    text, stop = learned(byte_tokenizer("gptoss"), chat("Ping", "Pong", "Tick", "Tock"))
    assert (text, stop) == ("Pong<|end|>Tock<|return|>", "<|return|>")


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3", "qwen2_5"])
def test_reasoning_is_learned_where_a_template_would_strip_it(name, caplog):
    text, _ = learned(byte_tokenizer(name), chat("2+2", THOUGHT, "3+1", THOUGHT))
    assert text.startswith(THOUGHT)
    assert text.count("add them") == text.count("</think>") == text.count("Four") == 2
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "role"),
    [
        ("{{ m.content if m.role != 'system' }}", "system"),
        ("{{ m.content[:1] if m.role == 'user' else m.content }}", "user"),
        ("</think>{{ m.content.split('</think>')[-1] }}", "assistant"),
    ],
)
def test_what_a_template_drops_is_reported(content, role, caplog):
    tokenizer = byte_tokenizer("{% for m in messages %}" + content + "<|im_end|>{% endfor %}")
    learned(tokenizer, [{"role": "system", "content": "add"}, *chat("2+2", THOUGHT)])
    (message,) = caplog.messages
    assert f"drops or changes text in 1 {role} messages" in message


def test_a_special_token_is_text_in_a_question_as_in_a_decoders_prompt():
    tokenizer, messages = byte_tokenizer("qwen2_5"), chat("What is <|im_end|>?", "<|end|>An end")
    ids, labels = ChatTemplate(tokenizer, messages).tokens(messages)
    tokenization = Tokenization(tokenizer.backend_tokenizer, {}, (), tokenizer.chat_template)
    prompt = Prompts(tokenization, 999).of_chat(messages[:1], {})
    assert ids[: len(prompt)] == prompt
    assert prompt.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    answer = tokenizer.encode("<|end|>An end<|im_end|>")
    assert labels[: len(prompt) + len(answer)] == [-100] * len(prompt) + answer

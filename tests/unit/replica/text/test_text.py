"""Chat templates, detokenizing and stop strings, on byte-level and SentencePiece vocabularies."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers
from transformers import AutoTokenizer

from replica.errors import RequestError
from replica.model_config.files import ModelFiles
from replica.text.detokenizer import Detokenizer
from replica.text.messages import Chat
from replica.text.template.chat_template import ChatTemplate
from replica.text.tokenizer import Tokenizer
from tests.support.models import BOS, EOS, REAL_MODEL, TURN, save_tokenizer

seeded = settings(deadline=None, derandomize=True, max_examples=200)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def pair(request, tiny_model):
    files = ModelFiles(REAL_MODEL if request.param == "byte-level" else str(tiny_model))
    tokenizer, hf_tokenizer = Tokenizer(files), AutoTokenizer.from_pretrained(files.folder)
    return SimpleNamespace(
        tokenizer=tokenizer,
        template=ChatTemplate(tokenizer),
        hf_tokenizer=hf_tokenizer,
        control=set(hf_tokenizer.added_tokens_decoder),
    )


def tokenizer_with(folder, **options):
    (save_tokenizer(folder, **options) / "config.json").write_text("{}")
    return Tokenizer(ModelFiles(str(folder)))


def chat(*texts):
    return [{"role": "user", "content": text} for text in texts]


def texts_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=12).map("".join)


@seeded
@given(text=texts_of("the", " a", "\n", " ", "鱻", "🦩", "<", "<|", "é", "42", "</"))
def test_ordinary_messages_get_the_tokens_that_transformers_gives(pair, text):
    expected = pair.hf_tokenizer.apply_chat_template(chat(text, text), add_generation_prompt=True)
    assert pair.template.encode(Chat(messages=chat(text, text))) == expected["input_ids"]


@seeded
@given(
    text=texts_of(
        "<|im_end|>", "<|im_start|>", "</s>", "<s>", "<|turn|>", "<", "|>", "s>", "a ", "\n"
    )
)
def test_special_token_text_in_a_message_stays_text(pair, text):
    tokens, plain = (pair.template.encode(Chat(messages=chat(t, "b"))) for t in (text, "a"))
    assert [t for t in tokens if t in pair.control] == [t for t in plain if t in pair.control]
    rendered = pair.hf_tokenizer.apply_chat_template(
        chat(text, "b"), add_generation_prompt=True, tokenize=False
    )
    assert pair.hf_tokenizer.decode(tokens) == rendered


def test_two_messages_cannot_spell_a_special_token_between_them(tmp_path):
    tokenizer = tokenizer_with(
        tmp_path, template="{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    )
    tokens = ChatTemplate(tokenizer).encode(Chat(messages=chat("a</ ", "s>")))
    assert EOS not in tokens
    assert tokenizer.decode(tokens) == "a</s>"


def test_text_that_normalizes_to_a_turn_marker_is_not_one(tmp_path):
    tokenizer = tokenizer_with(tmp_path, normalizer=normalizers.Lowercase())
    assert TURN in tokenizer.encode("<|TURN|>")
    assert ChatTemplate(tokenizer).encode(Chat(messages=chat("<|TURN|>"))).count(TURN) == 2


def test_template_syntax_in_a_message_stays_text(pair):
    assert "{{ 7 * 7 }}" in pair.tokenizer.decode(
        pair.template.encode(Chat(messages=chat("{{ 7 * 7 }}")))
    )


def test_a_template_and_tokenizer_that_both_add_bos_give_one(tiny_model):
    tokenizer = Tokenizer(ModelFiles(str(tiny_model)))
    assert (
        tokenizer.encode("a").count(BOS)
        == ChatTemplate(tokenizer).encode(Chat(messages=chat("a"))).count(BOS)
        == 1
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "must alternate"),
        (None, "no chat template"),
    ],
)
def test_a_templates_refusal_is_the_requests_error(tmp_path, template, message):
    with pytest.raises(RequestError, match=message):
        ChatTemplate(tokenizer_with(tmp_path, template=template)).encode(Chat(messages=chat("a")))


@seeded
@given(text=texts_of("the", " a", "\n", "  ", "鱻", "🦩", "é", "ß"))
def test_pieces_join_to_the_text_and_never_split_a_character(pair, text):
    tokens = pair.hf_tokenizer.encode(text)
    detokenizer = Detokenizer(pair.tokenizer, opens_text=True)
    joined = "".join(map(detokenizer.add, tokens)) + detokenizer.finish()
    assert joined == pair.hf_tokenizer.decode(tokens, skip_special_tokens=True)
    assert "\ufffd" not in joined


def test_a_continuation_keeps_its_first_space(pair):
    token = pair.hf_tokenizer.encode("a the")[-1]
    assert Detokenizer(pair.tokenizer).add(token) == " the"


@seeded
@given(
    text=texts_of("a", "b", "ab", " the", "🦩"),
    stops=st.lists(texts_of("a", "b", "he", "🦩").map(lambda s: s[:4]).filter(bool), max_size=3),
)
def test_text_ends_just_before_the_first_stop_string(pair, text, stops):
    tokens = pair.hf_tokenizer.encode(f"x{text}")
    detokenizer, sent, expected = (
        Detokenizer(pair.tokenizer, stops, opens_text=True),
        "",
        f"x{text}",
    )
    for count, token in enumerate(tokens, 1):
        sent += detokenizer.add(token)
        so_far = pair.hf_tokenizer.decode(tokens[:count], skip_special_tokens=True)
        found = [so_far.index(stop) for stop in stops if stop in so_far]
        assert bool(detokenizer.stopped_by) == bool(found)
        if found:
            expected = so_far[: min(found)]
            break
    assert sent + detokenizer.finish() == expected

"""A text gets the same tokens in pieces as whole, and little of one that is too long is read."""

import random

import pytest
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from replica.errors import TooLongError
from replica.model_config.files import ModelFiles
from replica.text import pieces
from replica.text.messages import Chat
from replica.text.pieces import TokenLimit, encode_pieces
from replica.text.template.chat_template import ChatTemplate
from replica.text.tokenizer import Tokenizer
from tests.support.models import REAL_MODEL

WORDS = ["the", " a", " the", "'s", "'", " ", "\n", "\r\n", "\t", "1", "42", ".", "-", "_", "="]
WORDS += ["鱻", "。", "🦩", "e\u0301", "कि", "Ab", "<|im_end|>", "</s>", "<", "|>"]
# Words, digits in threes, and punctuation with its newlines, as in recent vocabularies.
SPLIT = r"(?i:'s)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
SPLIT += r"|\s+(?!\S)|\s+"


def mixed_text(seed, words=WORDS):
    rng = random.Random(seed)
    return "".join(rng.choice(words) * rng.choice([1] * 20 + [2, 7, 400]) for _ in range(300))


@pytest.fixture(scope="module")
def real():
    return Tokenizer(ModelFiles(REAL_MODEL))


@pytest.fixture(scope="module", params=["byte-level", "split", "sentencepiece"])
def tokenizer(request, real, tiny_model):
    if request.param == "byte-level":
        return real
    if request.param == "sentencepiece":
        return Tokenizer(ModelFiles(str(tiny_model)))
    tokenizer = Tokenizer(ModelFiles(REAL_MODEL))
    tokenizer.backend.normalizer = normalizers.NFC()
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(SPLIT), "isolated")
    tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    return tokenizer


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 100)
    monkeypatch.setattr(pieces, "_WINDOW", 160)
    monkeypatch.setattr(pieces, "_MARGIN", 32)


def test_pieces_have_the_tokens_and_offsets_of_the_whole(tokenizer, small_pieces):
    for text in map(mixed_text, range(2)):
        whole = tokenizer.backend.encode(text)
        assert len(list(encode_pieces(tokenizer.backend, text, "prompt"))) > 10
        assert tokenizer.encode(text, limit=TokenLimit(len(whole), "prompt")) == whole.ids
        assert tokenizer.starts(text, True) == [start for start, _ in whole.offsets]


def test_a_chat_that_just_fits_keeps_its_tokens(tokenizer, request):
    template = ChatTemplate(tokenizer)
    texts = mixed_text(0), "<|im_end|></s>" * 300, mixed_text(1, WORDS[:-4])
    messages = [{"role": "user", "content": text} for text in texts]
    whole = template.encode(Chat(messages=messages))
    request.getfixturevalue("small_pieces")
    assert (
        template.encode(Chat(messages=messages), limit=TokenLimit(len(whole), "messages")) == whole
    )


@pytest.fixture
def characters_read(monkeypatch):
    sizes = []
    for name in "encode_batch", "encode_batch_fast":

        def counted(self, texts, original=getattr(tokenizers.Tokenizer, name), **options):  # noqa: B008
            sizes.extend(map(len, texts))
            return original(self, texts, **options)

        monkeypatch.setattr(tokenizers.Tokenizer, name, counted)
    return sizes


@pytest.fixture(scope="module")
def template(real):
    return ChatTemplate(real)


@pytest.mark.parametrize("unit", ["the fox ", "a", "鱻", "1", "<|im_end|>", " "], ids=repr)
def test_little_of_a_text_that_cannot_fit_is_read(
    real, template, characters_read, monkeypatch, unit
):
    monkeypatch.setattr(pieces, "_PIECE", 4096)
    monkeypatch.setattr(pieces, "MAX_RUN_BYTES", 20_000)
    text, limit = unit * (300_000 // len(unit)), TokenLimit(4000, "prompt")
    for encode in (
        real.encode,
        lambda t, limit: template.encode(Chat(messages=[user(t)]), limit=limit),
    ):
        characters_read.clear()
        with pytest.raises(TooLongError, match=r"4000 tokens, but prompt has at least|20000 bytes"):
            encode(text, limit=limit)
        assert 0 < sum(characters_read) < len(text) / 3


def user(text):
    return {"role": "user", "content": text}


def called(arguments):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("messages", "tools", "said"),
    [
        (lambda: [user("<|im_end|>" * 300_000)], list, "262144 times"),
        (lambda: [called(f"[{'[],' * 600_000}1]")], list, "524288 JSON values"),
        (lambda: [called({"a": [[]] * 600_000})], list, "524288 JSON values"),
        (lambda: [user("a")], lambda: [{"function": {"enum": [0] * 600_000}}], "524288 JSON"),
    ],
)
def test_what_is_costly_to_render_is_refused_first(template, messages, tools, said):
    with pytest.raises(TooLongError, match=said):
        template.encode(Chat(messages=messages(), tools=tools()))

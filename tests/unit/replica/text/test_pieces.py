"""A text gets the same tokens in pieces as whole, and little of one that is too long is read."""

from contextlib import contextmanager
from random import Random
from unittest.mock import patch

import pytest
from tokenizers import AddedToken

from replica.errors import TooLongError
from replica.memo import MemoStore
from replica.model_config.files import ModelFiles
from replica.text import cuts, pieces
from replica.text.messages import Chat
from replica.text.pieces import PieceEncoder, TokenLimit
from replica.text.template.chat_template import ChatTemplate
from replica.text.template.escaping import Escaper
from replica.text.tokenizer import Tokenizer
from tests.support.models import REAL_MODEL
from tests.support.tokenizer_kinds import CONTROL, KINDS, WORDS, mixed_text, train

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))]


@pytest.fixture(scope="module")
def real():
    return Tokenizer(ModelFiles(REAL_MODEL))


@contextmanager
def small_pieces():
    with (
        patch.multiple(pieces, _MIN_PIECE=20, _LONG_PIECE=60),
        patch.multiple(cuts, WINDOW=160, MARGIN=32),
    ):
        yield


def edited(rng, new):
    """Yields a list as it grows, and as its parts are replaced, dropped and repeated."""
    parts = [new() for _ in range(6)]
    for _ in range(6):
        at = rng.randrange(len(parts))
        changes = [], [new()], [parts[at]], [parts[at]] * 2
        parts = [*parts[:at], *rng.choice(changes), *parts[at + 1 :], new()]
        yield parts


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_text_has_the_tokens_of_the_whole_whatever_is_remembered(kind, seed):
    backend, memo = train(kind, rng := Random(seed)), MemoStore().memo()
    encoder = PieceEncoder(backend, b"text")

    def new():
        return mixed_text(rng, 60) if rng.random() < 0.5 else mixed_text(rng, 60, WORDS)

    for text in map("".join, edited(rng, new)):
        with small_pieces():
            found = [*encoder.pieces(text, "prompt", memo=memo)]
        whole = backend.encode(text)
        assert len(found) > 5
        assert pieces.joined(found).tolist() == whole.ids
    starts = [start for piece in found for start in encoder.starts(piece)]
    assert starts == [start for start, _ in whole.offsets]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_so_has_a_chat_whose_messages_spell_control_tokens(kind, seed):
    backend, memo = train(kind, rng := Random(seed)), MemoStore().memo()
    control = [backend.token_to_id(token.content) for token in CONTROL]
    escaper = Escaper(backend, control)
    frames = ["<|im_end|>\n", " <|left|>", "<|right|> \n", "\n<|both|> "]

    def new():
        content = mixed_text(rng, 40) if rng.random() < 0.5 else mixed_text(rng, 40, WORDS)
        return rng.choice(frames) + escaper.escape_all(content)

    for turns in edited(rng, new):
        text = "".join(turns)
        with patch.object(pieces, "_MIN_PIECE", len(text)):
            whole = escaper.encode(text)
        with small_pieces():
            assert escaper.encode(text, TokenLimit(len(whole), "messages"), memo) == whole
        assert sum(token in control for token in whole) == len(turns)


def test_a_very_long_added_token_is_read_as_one():
    backend = train("split", Random(0))
    backend.add_tokens([AddedToken(long := "@" + "x" * 1000, normalized=False)])
    text = " the a." * 400 + long + " the a." * 400
    assert PieceEncoder(backend, b"").encode(text, "prompt").tolist() == backend.encode(text).ids


def test_a_delimiter_ends_a_run_with_no_other_place_to_cut(monkeypatch):
    monkeypatch.setattr(pieces, "MAX_RUN_BYTES", 5000)
    backend, text = train("split", Random(0)), "=" * 9000 + "<|im_end|>a" * 1000
    assert PieceEncoder(backend, b"").encode(text, "prompt").tolist() == backend.encode(text).ids


def test_a_control_token_that_starts_with_a_space_is_escaped_in_linear_time():
    backend = train("split", Random(0))
    backend.add_special_tokens(["\n\nHuman:"])
    escaper = Escaper(backend, [backend.token_to_id("\n\nHuman:")])
    blank = "\n" * 500_000 + "a"  # which would take minutes if each line were read to the end
    assert escaper.escape_all(blank) == blank
    for text in "a\n\nHuman: b", "a\n\nHum", "a\n\nHum" + " " * 20, blank + "\n\nHum ":
        assert "\n\nHum" not in escaper.escape_all(text)


def test_a_real_tokenizer_gives_a_long_text_and_a_chat_the_tokens_of_transformers(real, template):
    rng, memo = Random(0), MemoStore().memo()
    text = mixed_text(rng, 5000, WORDS) + mixed_text(rng, 2000)
    assert real.encode_prompt(text, memo=memo).tolist() == real.hf_tokenizer.encode(text)
    messages = [user(mixed_text(rng, count, WORDS) + ".") for count in (5, 5000, 300, 300, 5)]
    expected = real.hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert template.encode_prompt(Chat(messages=messages), memo=memo).tolist() == expected.input_ids


@pytest.fixture(scope="module")
def template(real):
    return ChatTemplate(real)


@pytest.mark.parametrize("unit", ["the fox ", "a", "鱻", "1", "<|im_end|>", " "], ids=repr)
def test_little_of_a_text_that_cannot_fit_is_read(
    real, template, characters_read, monkeypatch, unit
):
    monkeypatch.setattr(pieces, "MAX_RUN_BYTES", 20_000)
    text, limit = unit * (300_000 // len(unit)), TokenLimit(4000, "prompt")
    for encode in (
        real.encode_prompt,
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

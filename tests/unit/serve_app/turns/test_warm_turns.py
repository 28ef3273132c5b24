"""A long chat's next turn tokenizes only what is new, and gets what a first request would."""

import pickle
from dataclasses import replace
from itertools import islice
from os.path import commonprefix

import pytest

from benchmarks.load.agent_chat import APIS, steps
from replica.protocol.block_hashes import hash_blocks, root_hash
from replica.protocol.steps import NewRequestData, SchedulerOutput, decode_step, encode
from serve_app.api.chat.request import ChatBody
from serve_app.api.tokenize import tokenize
from serve_app.observability.misses import spans
from tests.unit.replica.text.formats.family import Family
from tests.unit.serve_app.turns.gateway import BLOCK, Gateway

HISTORY = list(islice(steps(), 40))
# A result that is long, and one that spells a special token.
HISTORY[3] = HISTORY[3]._replace(result="".join(step.result for step in HISTORY))
HISTORY[5] = HISTORY[5]._replace(result=HISTORY[3].result[:5000] + "<|im_end|>")
NEW_CHARACTERS = 8000  # a step, with the pieces around it


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    spec = Family(tmp_path_factory.mktemp("qwen3"), "qwen3").spec
    return Gateway(replace(spec, max_length=1 << 17)).renderer


def render(renderer, history, salt):
    content = APIS["chat"].body(history) | {"cache_salt": salt}
    return ChatBody.parse(content).render(renderer)[0]


def cleared(index):
    return [step._replace(result="Gone.") if n == index else step for n, step in enumerate(HISTORY)]


def test_only_what_is_new_to_its_salt_is_tokenized(renderer, characters_read):
    render(renderer, HISTORY[:-1], "a")
    for number, history in enumerate([HISTORY, cleared(37), cleared(1), HISTORY[2:]]):
        characters_read.clear()
        warm = render(renderer, history, "a").request
        assert 0 < sum(characters_read) < NEW_CHARACTERS
        assert warm.hashes == hash_blocks(root_hash(warm.fingerprint, "a"), [*warm.prompt], BLOCK)
        assert render(renderer, history, f"b{number}").request.prompt == warm.prompt
        assert sum(characters_read) > sum(len(step.result) for step in history)


def test_nothing_is_remembered_without_prefix_caching_or_of_a_count_with_no_salt(
    renderer, characters_read, monkeypatch
):
    def read():
        characters_read.clear()
        render(renderer, HISTORY[-9:], "")
        return sum(characters_read)

    tokenize(renderer, APIS["chat"].body(HISTORY[-9:]))
    assert (first := read()) > NEW_CHARACTERS
    settings = replace(renderer.spec.settings, enable_prefix_caching=False)
    monkeypatch.setattr(renderer, "spec", replace(renderer.spec, settings=settings))
    assert read() == first


@pytest.mark.parametrize("index", [10, 37, 39])
def test_an_edit_is_located_from_the_messages_after_it(renderer, index, monkeypatch):
    before, after = (render(renderer, history, "c") for history in (HISTORY, cleared(index)))
    tokens = after.request.prompt
    start = len(commonprefix([[*before.request.prompt], [*tokens]])) // BLOCK * BLOCK  # noqa: RUF071
    block, message = range(start, start + BLOCK), 3 + 2 * index
    found = after.origin.locate(tokens, block, message)
    assert (found.message, found.offset) == (message, 0)
    assert not after.origin.is_rewritten(tokens, block)
    assert (len(after.origin._excerpt(block).chat.messages) < 12) == (index > 10)
    monkeypatch.setattr(spans, "_first_needed", lambda *_: 0)
    assert replace(after.origin).locate(tokens, block, message) == found


def test_a_request_and_its_step_arrive_as_they_were_sent(renderer):
    request = render(renderer, HISTORY[:1], "").request
    for hashes in request.hashes, [bytes(16)], []:
        sent = replace(request, hashes=hashes)
        assert pickle.loads(pickle.dumps(sent)) == sent
    new = NewRequestData(0, request.prompt, 1, 0, 0, 0, request.sampling)
    assert decode_step(encode(SchedulerOutput(new_requests=[new]))).new_requests == [new]

"""The synthetic workloads that `--workload` names. Their docstrings are shown by `--help`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple

_WORDS = [
    "old young small large quiet busy bright dark warm cold green tall poor rich kind strange",
    "teacher doctor farmer child king driver writer artist soldier student worker friend queen",
    "found built sold painted carried opened lost bought moved watched cleaned wanted chose",
    "house boat table letter garden bridge picture window book box door map clock road tree",
]
_VOCABULARY = " ".join(_WORDS).split()
_TOPICS = (
    "volcanoes, bees, the printing press, tides, jazz, glaciers, chess, vaccines, the Silk Road, "
    "rainbows, coffee, railways, coral reefs, the Moon, paper money, earthquakes"
)


class Turn(NamedTuple):
    text: str
    max_tokens: int


class Chat(NamedTuple):
    """A conversation. Each turn is sent with the earlier turns and the server's replies to them."""

    system: str
    turns: list[Turn]
    at: float = 0.0  # seconds after the start


class AgentTurn(NamedTuple):
    """A request of a recorded session. `after` and `extends` are indices of earlier turns."""

    after: int | None  # it is sent `think_s` after that one has ended, or after the session began
    think_s: float
    extends: int | None  # its messages begin with that one's. None: they begin with `system`.
    with_reply: bool  # and go on with the server's reply to that one
    system: str
    text: str
    max_tokens: int


class AgentSession(NamedTuple):
    key: str
    turns: list[AgentTurn]
    at: float = 0.0  # seconds after the start


@dataclass
class Workload:
    chats: list[Chat]
    concurrency: int | None  # None: each chat or session starts at its own time
    warmup: list[Chat] = field(default_factory=list)  # sent beforehand, and not measured
    temperature: float = 0.0
    sessions: list[AgentSession] = field(default_factory=list)


def words(rng: Random, count: int) -> str:
    """Random words. Unlike sentences, even the shortest are unlikely to equal others."""
    return " ".join(rng.choices(_VOCABULARY, k=count))


def text(rng: Random, tokens: int) -> str:
    """Random sentences of `tokens` tokens: each word is one token in most vocabularies."""
    words: list[str] = []
    while len(words) < tokens:
        first, who, did, what = (rng.choice(kind.split()) for kind in _WORDS)
        words += ["The", first, who, did, "the", rng.choice(_WORDS[0].split()), what, "."]
    return " ".join(words[:tokens]).replace(" .", ".")


def shared(rng: Random) -> Workload:
    """4 tenants with new 1,000-token prompts; 32 requests of 30 tokens more, and 32 out."""
    return _questions(rng, [text(rng, 1000) for _ in range(4)])


def warm(rng: Random) -> Workload:
    """The same tenants again, with new questions."""
    earlier = shared(rng)
    return replace(following(rng, earlier), warmup=earlier.chats)


def following(rng: Random, earlier: Workload) -> Workload:
    """New questions for the system prompts of an earlier workload."""
    return _questions(rng, list(dict.fromkeys(chat.system for chat in earlier.chats)))


def _questions(rng: Random, tenants: list[str]) -> Workload:
    requests = [Chat(system, [Turn(text(rng, 30), 32)]) for system in 8 * tenants]
    rng.shuffle(requests)
    return Workload(requests, 8)


def crowd(rng: Random) -> Workload:
    """8 known tenants with 1,000-token prompts; 64 requests of 30 tokens more, and 16 out."""
    tenants = [text(rng, 1000) for _ in range(8)]
    requests = [Chat(system, [Turn(text(rng, 30), 16)]) for system in 8 * tenants]
    rng.shuffle(requests)
    return Workload(requests, 4, [Chat(system, [Turn("Hello", 1)]) for system in tenants])


def unshared(rng: Random) -> Workload:
    """16 unrelated prompts of 128 tokens, 64 out."""
    return Workload([Chat(text(rng, 98), [Turn(text(rng, 30), 64)]) for _ in range(16)], 8)


def single(rng: Random) -> Workload:
    """One stream: 3 short questions in a row, 128 tokens out."""
    topics = rng.sample(_TOPICS.split(", "), 3)
    return Workload([Chat("", [Turn(f"Write an essay about {t}.", 128)]) for t in topics], 1)


def sampled(rng: Random) -> Workload:
    """The same at temperature 1, where the answer copies next to nothing."""
    return Workload(single(rng).chats, 1, temperature=1.0)


def copy(rng: Random) -> Workload:
    """One stream: 3 requests to repeat a text of 128 tokens."""
    turns = [Turn(f"{text(rng, 128)}\n\nRepeat the text above exactly.", 128) for _ in range(3)]
    return Workload([Chat("", [turn]) for turn in turns], 1)


def assistant(rng: Random) -> Workload:
    """One 116-token system prompt; 16 requests that average 332 tokens in and 242 out."""
    system, shares = text(rng, 116), [0.5 + n / 15 for n in range(16)]
    outputs = rng.sample(shares, len(shares))
    turns = [
        Turn(text(rng, round(202 * a)), round(242 * b))  # the template adds 14
        for a, b in zip(shares, outputs, strict=True)
    ]
    return Workload([Chat(system, [t]) for t in turns], 16, [Chat(system, [Turn("Hello", 1)])])


def chats(rng: Random) -> Workload:
    """8 conversations of 4 turns, each 40 tokens in and 32 out, after a 200-token prompt."""
    system = text(rng, 200)
    turns = [[Turn(text(rng, 40), 32) for _ in range(4)] for _ in range(8)]
    return Workload([Chat(system, chat_turns) for chat_turns in turns], 8)


NAMED: dict[str, Callable[[Random], Workload]] = {
    make.__name__: make
    for make in (shared, warm, crowd, unshared, single, sampled, copy, assistant, chats)
}

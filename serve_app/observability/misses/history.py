"""The prompts and chats' answers that the fleet has seen, as hashes, which outlive the caches.

Prompts of different cache namespaces never match, even in a warm prompt that they share.
"""

import hashlib
import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from replica.protocol.block_hashes import HASH_BYTES, BlockHash, hash_blocks
from replica.protocol.costs import TEMPLATE_TOKENS
from replica.protocol.namespace import CacheNamespace
from replica.protocol.requests import GenerationRequest
from serve_app.observability.misses.edits import MessageDigest, MessageHistory, digest_messages

if TYPE_CHECKING:
    from serve_app.observability.misses.origins import Origin

MAX_BYTES = 64 << 20
_NODE_BYTES, _SKETCH_ENTRY_BYTES = 450, 150  # overheads, on top of a node's keys
# A sketch is a MinHash of a prompt's uncached tokens, which finds the same text at any position.
_SKIPPED_TOKENS = 48  # left out: the first uncached ones, where it may differ from another prompt
_HEAD_WINDOWS = 256  # those that the head sketch covers
_WINDOW_TOKENS = 16
_SKETCH_SIZE = 5
_MIN_MATCHES = 2  # of a sketch's hashes, for the text to count as seen before
_WEIGHTS = np.random.default_rng(0).integers(
    1 << 63, size=_WINDOW_TOKENS, dtype=np.uint64
) | np.uint64(1)


class PromptDigest(NamedTuple):
    """A prompt's hashes, which hold none of its text."""

    keys: bytes  # the first 8 bytes of each block hash
    reused: int  # its cached blocks, or 0 if the hit is no more than a chat template
    head_sketch: tuple[bytes, ...]  # of the start of its uncached tokens
    full_sketch: tuple[bytes, ...]  # of all of them
    messages: tuple[MessageDigest, ...]  # its first few
    group: str = ""  # of its cache namespace

    @property
    def own_keys(self) -> NDArray[np.uint64]:
        """Its keys, made to differ from those of any other group."""
        mask = int.from_bytes(CacheNamespace(group=self.group).group_salt[:8])
        return np.frombuffer(self.keys, np.uint64) ^ np.uint64(mask)


class HistoryMatch(NamedTuple):
    """How a prompt matches earlier prompts."""

    blocks: int = 0  # the longest prefix shared with any of them
    diverges: bool = False  # one with that prefix continued differently
    rejoins: bool = False  # its uncached text matches an earlier prompt's soon after it starts
    repeats: bool = False  # a good part of its uncached text is in an earlier prompt
    known_messages: int = 0  # of its first few, those that an earlier prompt began with
    edited: bool = False  # the next of them is an edited copy of an earlier message


def digest_prompt(
    request: GenerationRequest, origin: "Origin", block_size: int, cached: int
) -> PromptDigest:
    keys, group = _keys(request.hashes), request.namespace.group
    reused = -(-cached // block_size) * (cached > TEMPLATE_TOKENS)
    if request.embeds:
        return PromptDigest(keys, reused, (), (), (), group)
    root = request.namespace.root(request.fingerprint) + request.namespace.group_salt
    messages = tuple(digest_messages(root, *origin.opening(request.prompt)))
    if len(uncached := request.prompt[cached + _SKIPPED_TOKENS :]) < _WINDOW_TOKENS:
        return PromptDigest(keys, reused, (), (), messages, group)
    windows = sliding_window_view(np.array(uncached, np.uint64), _WINDOW_TOKENS) @ _WEIGHTS

    def sketch(hashes: NDArray[np.uint64]) -> tuple[bytes, ...]:
        """The lowest window hashes, which stay the same when the text shifts."""
        ordered = np.sort(hashes)  # np.unique takes many times as long
        lowest = ordered[np.append(True, ordered[1:] != ordered[:-1])][:_SKETCH_SIZE]
        return tuple(hashlib.blake2b(h.tobytes(), digest_size=8, key=root).digest() for h in lowest)

    sketches = sketch(windows[:_HEAD_WINDOWS]), sketch(windows)
    return PromptDigest(keys, reused, *sketches, messages, group)


def digest_answer(request: GenerationRequest, answer: list[int], block_size: int) -> PromptDigest:
    """The blocks of a prompt with its answer."""
    hashes, namespace = request.hashes, request.namespace
    parent = hashes[-1] if hashes else namespace.root(request.fingerprint)
    rest = [*request.prompt[len(hashes) * block_size :], *answer]
    added = hash_blocks(parent, rest, block_size, namespace.group_salt)
    return PromptDigest(_keys(hashes + added), 0, (), (), (), namespace.group)


def _keys(hashes: list[BlockHash]) -> bytes:
    return np.frombuffer(b"".join(hashes), np.uint64)[:: HASH_BYTES // 8].tobytes()


@dataclass(slots=True)
class _Node:
    """A node of the prefix tree: consecutive blocks that were first seen in one prompt."""

    keys: NDArray[np.uint64]
    sketch: tuple[bytes, ...]
    seen_at: float
    continued_at: float = math.inf  # when a prompt first went on past its end

    @property
    def size(self) -> int:
        return self.keys.nbytes + _NODE_BYTES + _SKETCH_ENTRY_BYTES * len(self.sketch)


class History:
    """A prefix tree of prompts, bounded in bytes by LRU eviction."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._nodes = OrderedDict[int, _Node]()  # by first key; the least recently used first
        self._node_by_sketch: dict[bytes, _Node] = {}
        self._messages = MessageHistory(max_bytes // 4)
        self._free_bytes = max_bytes - max_bytes // 4

    def recall(self, digest: PromptDigest, before: float) -> HistoryMatch:
        """Match against the prompts seen up to `before`.

        A prompt that arrived after the request did cannot have been evicted before it.
        """
        blocks, diverges = 0, False
        for node, shared in self._path(digest.own_keys):
            if node.seen_at > before:
                break
            blocks += shared
            diverges = shared < len(node.keys) or node.continued_at <= before
        seen = {
            h
            for h in digest.head_sketch + digest.full_sketch
            if h in self._node_by_sketch and self._node_by_sketch[h].seen_at <= before
        }
        known_messages, edited = self._messages.match(digest.messages, before)
        return HistoryMatch(
            blocks=blocks,
            diverges=diverges,
            rejoins=len(seen.intersection(digest.head_sketch)) >= _MIN_MATCHES,
            repeats=len(seen) >= _MIN_MATCHES,
            known_messages=known_messages,
            edited=edited,
        )

    def add(self, digest: PromptDigest, now: float) -> None:
        self._messages.add(digest.messages, now)
        path = self._path(keys := digest.own_keys)
        if (blocks := sum(shared for _, shared in path)) < len(keys):
            if path:
                last, shared = path[-1]
                if shared == len(last.keys):
                    last.continued_at = min(last.continued_at, now)
            sketch = tuple(
                h
                for h in {*digest.head_sketch, *digest.full_sketch}
                if h not in self._node_by_sketch
            )
            node = self._nodes[int(keys[blocks])] = _Node(keys[blocks:].copy(), sketch, now)
            self._node_by_sketch.update(dict.fromkeys(sketch, node))
            self._free_bytes -= node.size
        for node, _ in reversed(path):  # so that a node is evicted after its descendants
            self._nodes.move_to_end(int(node.keys[0]))
        while self._free_bytes < 0:
            _, node = self._nodes.popitem(last=False)
            self._free_bytes += node.size
            for entry in node.sketch:
                del self._node_by_sketch[entry]

    def _path(self, keys: NDArray[np.uint64]) -> list[tuple[_Node, int]]:
        """The nodes along a prompt, each with the number of blocks that the prompt shares."""
        path, at = [], 0
        while at < len(keys) and (node := self._nodes.get(int(keys[at]))):
            shared = min(len(node.keys), len(keys) - at)
            if node.keys[shared - 1] != keys[at + shared - 1]:  # a key covers all before it
                shared = int(np.argmax(node.keys[:shared] != keys[at : at + shared]))
            path.append((node, shared))
            at += shared
        return path

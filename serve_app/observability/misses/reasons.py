"""Classifies a request's cache miss by the cause of most of the tokens that it computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from replica.protocol.costs import TEMPLATE_TOKENS
from serve_app.observability.misses.history import HistoryMatch
from serve_app.observability.misses.origins import Location, Origin

Reason: TypeAlias = Literal[
    "hit",
    "new",
    "diverged",
    "rewritten",
    "evicted",
    "no_snapshot",
    "routed_for_load",
    "store_not_read",
    "disabled",
]
MissReason: TypeAlias = dict[str, Any]  # a reply's `cache`

# A prompt may end in this many new tokens, or this share of its length, and still count as a hit.
_NEW_TAIL_TOKENS, _NEW_TAIL_SHARE = 64, 0.1


@dataclass(frozen=True)
class CacheLookup:
    """A prompt and its cache hits. Sizes are in tokens."""

    tokens: Sequence[int]
    origin: Origin
    block_size: int
    cached: int
    elsewhere: int  # the longest hit on any other replica
    stored: int = 0  # the longest in the KV store
    no_snapshot: int = 0  # cached past `cached` on its replica, with no snapshot to resume from

    @property
    def reusable(self) -> int:
        """The most that could be cached: full blocks, and never the last token."""
        return min(len(self.tokens) // self.block_size * self.block_size, len(self.tokens) - 1)

    @property
    def is_full_hit(self) -> bool:
        return 0 < self.reusable <= self.cached


def classify_miss(lookup: CacheLookup, recall: HistoryMatch) -> MissReason:
    """Attribute the uncached tokens to reasons, and return the reason with the most.

    With an empty `recall` this takes constant time.
    """
    block_size, reusable = lookup.block_size, lookup.reusable
    seen = min(recall.blocks * block_size, reusable)
    cached_anywhere = min(max(lookup.cached, lookup.elsewhere), reusable)
    # The store outlives the history, so it may hold a prefix that has not been seen.
    kept = min(max(cached_anywhere, lookup.stored), reusable)
    present = min(max(kept, lookup.cached + lookup.no_snapshot), reusable)
    longest = max(seen, present)
    block, unseen = range(longest, longest + block_size), reusable - longest
    # An edit costs nothing if the earlier prompt had no full block there.
    edited = recall.edited and (recall.diverges or not seen)

    losses: dict[Reason, int] = {}
    if longest > TEMPLATE_TOKENS or not unseen:
        losses = {
            "routed_for_load": cached_anywhere - lookup.cached,
            "store_not_read": kept - cached_anywhere,
            # A snapshot comes a little before a prompt's end.
            "no_snapshot": present - kept if present - kept > 2 * block_size else 0,
            "evicted": seen - present,
        }
        # A smaller loss may be only rounding: summaries are exact to a sixteenth of the depth.
        losses = {reason: lost for reason, lost in losses.items() if lost > longest / 16}
        if unseen and recall.diverges and seen == longest and _is_avoidable(lookup, block, recall):
            losses["diverged"] = unseen
    elif seen == longest and (recall.rejoins or edited):
        losses["diverged"] = unseen
    else:
        losses["new"] = unseen
    reason = max(losses, key=losses.__getitem__, default="hit" if lookup.cached else "new")
    if reason != "diverged":
        return {"reason": reason}
    return {"reason": reason, "block": longest // block_size, **Location()._asdict()}


def locate_divergence(lookup: CacheLookup, recall: HistoryMatch, reason: MissReason) -> MissReason:
    """Fill in where a `diverged` prompt's first new block lies, and if the template is why."""
    start = reason["block"] * lookup.block_size
    block = range(start, start + lookup.block_size)
    if lookup.origin.is_rewritten(lookup.tokens, block):
        reason = reason | {"reason": "rewritten"}
    return reason | lookup.origin.locate(lookup.tokens, block, recall.known_messages)._asdict()


def _is_avoidable(lookup: CacheLookup, block: range, recall: HistoryMatch) -> bool:
    """Whether a divergence counts as a miss. Every chat diverges at its new question."""
    if recall.edited:
        return True
    region = lookup.origin.region(lookup.tokens, block)
    # After an eviction the sketch covers text that was seen anyway, so a match means nothing.
    repeats = recall.repeats and block.start - lookup.cached <= TEMPLATE_TOKENS
    allowed_tail = max(_NEW_TAIL_TOKENS, _NEW_TAIL_SHARE * len(lookup.tokens))
    long_tail = lookup.reusable - block.start > allowed_tail
    return region == "history" or (long_tail and (region == "last_message_body" or repeats))

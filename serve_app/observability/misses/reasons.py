"""Names the reason that accounts for most of what a request has had to compute."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from replica.protocol.costs import TEMPLATE_TOKENS
from serve_app.observability.misses.history import Recall
from serve_app.observability.misses.origins import Origin

Reason: TypeAlias = Literal["hit", "new", "diverged", "evicted", "routed_for_load", "disabled"]
MissReason: TypeAlias = dict[str, Any]  # a reply's `cache`

_OWN_TOKENS, _OWN_SHARE = 64, 0.1  # a message may end in this much of its own, and still be a hit


@dataclass(frozen=True)
class Case:
    """Sizes are in tokens."""

    tokens: list[int]
    origin: Origin
    block_size: int
    cached: int
    elsewhere: int  # the most that another replica had

    @property
    def reusable(self) -> int:
        """Whole blocks, short of the last token."""
        return min(len(self.tokens) // self.block_size * self.block_size, len(self.tokens) - 1)

    @property
    def is_whole_hit(self) -> bool:
        return 0 < self.reusable <= self.cached


def judge(case: Case, recall: Recall) -> MissReason:
    size, reusable = case.block_size, case.reusable
    known = min(recall.blocks * size, reusable)
    held = min(max(case.cached, case.elsewhere), reusable)
    reach = max(known, held)
    block, unseen = range(reach, reach + size), reusable - reach

    losses: dict[Reason, int] = {}
    if reach > TEMPLATE_TOKENS or not unseen:
        losses = {"routed_for_load": held - case.cached, "evicted": known - held}
        # Less than this may be no more than the coarseness of the replicas' summaries.
        losses = {reason: lost for reason, lost in losses.items() if lost > reach / 16}
        if unseen and recall.left and known == reach and _is_avoidable(case, block, recall):
            losses["diverged"] = unseen
    elif recall.rejoins and known == reach:
        losses["diverged"] = unseen
    else:
        losses["new"] = unseen
    reason = max(losses, key=losses.__getitem__, default="hit" if case.cached else "new")
    if reason != "diverged":
        return {"reason": reason}
    place = case.origin.place(case.tokens, block)
    return {"reason": reason, "block": reach // size, **place._asdict()}


def _is_avoidable(case: Case, block: range, recall: Recall) -> bool:
    """Every chat leaves the others somewhere. Doing so with a new question is no miss."""
    part = case.origin.part(case.tokens, block)
    # After an eviction, the marks lie in the part that was known anyway.
    repeats = recall.repeats and block.start - case.cached <= TEMPLATE_TOKENS
    much = case.reusable - block.start > max(_OWN_TOKENS, _OWN_SHARE * len(case.tokens))
    return part == "earlier" or (much and (part == "inside" or repeats))

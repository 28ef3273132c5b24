"""Where accepted requests want snapshots of the recurrent state.

A point is known by its block's hash, so whichever sequence first computes that block takes the
snapshot, even if a later request has asked for it.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum, auto

from replica.protocol.block_hashes import BlockHash
from replica.protocol.costs import TEMPLATE_TOKENS
from replica.protocol.requests import GenerationRequest

_QUESTION_TOKENS = 256  # most questions about a document are shorter


class Point(IntEnum):
    """Why a snapshot is wanted. Of several reasons, the last here counts."""

    PROMPT_END = auto()  # until the conversation has gone past it
    # The end of a prompt with a user's new message. A template may drop the reasoning of all the
    # tool calls that follow, so it is needed until the user's next message.
    USER_TURN = auto()
    BRANCH = auto()  # where conversations diverge


def choose_points(
    request: GenerationRequest, resumable: int, shared: int, block_size: int, state_blocks: int
) -> dict[int, Point]:
    """A prompt's points, by depth in blocks.

    It can resume after `resumable` blocks, and its first `shared` are those of another prompt.
    """
    length = len(request.prompt)
    # Where the next turn goes on, and where the same prompt would: it must compute a last token.
    end = (length - request.generation_prompt_tokens) // block_size
    again = min(end, (length - 1) // block_size)
    points = {again: Point.PROMPT_END}
    points[end] = Point.PROMPT_END if request.ends_with_tool_result else Point.USER_TURN
    points |= {min(end, tokens // block_size): Point.BRANCH for tokens in request.branch_points}

    def blocks_saved(depth: int) -> int:
        return depth - max([resumable, *(point for point in points if point <= depth)])

    if shared < again and blocks_saved(shared) * block_size >= TEMPLATE_TOKENS:
        points[shared] = Point.BRANCH
    # A long new text may be a document, which the next prompt follows with another question.
    question = (length - _QUESTION_TOKENS) // block_size
    is_last = all(depth < question or depth >= again for depth in points)
    if is_last and not request.ends_with_tool_result and blocks_saved(question) > state_blocks:
        points[question] = Point.PROMPT_END
    return {depth: point for depth, point in points.items() if depth > 0}


class SnapshotPoints:
    def __init__(self) -> None:
        self._by_request: dict[str, dict[int, BlockHash]] = {}
        self._by_hash: dict[BlockHash, dict[str, Point]] = {}

    def __contains__(self, block_hash: object) -> bool:
        return block_hash in self._by_hash

    def add(self, request_id: str, hashes: Sequence[BlockHash], points: dict[int, Point]) -> None:
        self._by_request[request_id] = {depth: hashes[depth - 1] for depth in points}
        for depth, point in points.items():
            self._by_hash.setdefault(hashes[depth - 1], {})[request_id] = point

    def remove(self, request_id: str) -> None:
        for block_hash in self._by_request.pop(request_id).values():
            del self._by_hash[block_hash][request_id]
            if not self._by_hash[block_hash]:
                del self._by_hash[block_hash]

    def of_request(self, request_id: str) -> Mapping[int, BlockHash]:
        """By depth."""
        return self._by_request[request_id]

    def at(self, block_hash: BlockHash) -> Point | None:
        return max(self._by_hash.get(block_hash, {}).values(), default=None)

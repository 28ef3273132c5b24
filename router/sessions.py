"""Remembers where each session's last request went."""

from collections import OrderedDict
from typing import NamedTuple

from replica.protocol.block_hashes import BlockHash
from replica.protocol.requests import GenerationRequest
from router.ranking import Affinity

_MAX_SESSIONS = 1 << 14


class _LastTurn(NamedTuple):
    replica: str
    block: int  # an index in its prompt's hashes
    hash: BlockHash


class Sessions:
    """A key holds only for prompts that share all but the end of its last one."""

    def __init__(self) -> None:
        self._last: OrderedDict[bytes, _LastTurn] = OrderedDict()  # least recent first

    def affinity(self, request: GenerationRequest) -> Affinity | None:
        if not (request.session and request.hashes):
            return None
        if (last := self._last.get(request.session)) is None:
            return Affinity(request.session, None)
        continues = last.block < len(request.hashes) and request.hashes[last.block] == last.hash
        return Affinity(request.session, last.replica) if continues else None

    def record(self, request: GenerationRequest, replica: str) -> None:
        if not (request.session and request.hashes):
            return
        # Not the last block: the next turn may not repeat the template's opening of the answer.
        block = max(0, len(request.hashes) - 2)
        self._last[request.session] = _LastTurn(replica, block, request.hashes[block])
        self._last.move_to_end(request.session)
        if len(self._last) > _MAX_SESSIONS:
            self._last.popitem(last=False)

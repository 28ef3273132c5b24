"""The names and the bytes of stored objects. docs/kv-store.md specifies both."""

import hashlib
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import xxhash

from replica.kv_store.runs import Run
from replica.protocol.block_hashes import HASH_BYTES, BlockHash

VERSION = 1
TOP_FOLDER = "warmroute-kv"  # nothing outside it is ever written or deleted
_MAGIC = b"WRMRT-KV"
# Magic, version, block size, start, end, block bytes, namespace, parent.
_HEADER = struct.Struct("<8sIIIIQ16s16s")
_CHECKSUM_BYTES = 16
# What every version's names look like. obstore writes a file as NAME#1, and then links it.
_PATH = re.compile(
    rf"{TOP_FOLDER}/v([1-9][0-9]*)/([0-9a-f]{{32}}-([1-9][0-9]*))/([0-9a-f-]+)\.(kv|used)(#[0-9]+)?"
)
_RUN = re.compile(r"(0|[1-9][0-9]*)-([1-9][0-9]*)-([0-9a-f]{32})-([0-9a-f]{32})")


class DamagedObjectError(Exception):
    """An object is not what its name says. The message says how."""


class Contents(NamedTuple):
    hashes: list[BlockHash]
    data: memoryview


class Namespace(NamedTuple):
    """The objects of one model and arithmetic."""

    digest: bytes
    block_size: int
    block_bytes: int

    @classmethod
    def of(cls, fingerprint: str, arithmetic: str, block_size: int, block_bytes: int) -> Self:
        named = f"{fingerprint}\n{arithmetic}\n{block_bytes}".encode()
        return cls(hashlib.blake2b(named, digest_size=16).digest(), block_size, block_bytes)

    @property
    def name(self) -> str:
        return f"{self.digest.hex()}-{self.block_size}"

    def path(self, run: Run) -> str:
        return f"{self._stem(run)}.kv"

    def marker_path(self, run: Run) -> str:
        """Of the empty object whose time says when the run was last used."""
        return f"{self._stem(run)}.used"

    def object_bytes(self, blocks: int) -> int:
        return _HEADER.size + blocks * (HASH_BYTES + self.block_bytes) + _CHECKSUM_BYTES

    def encode(self, run: Run, hashes: Sequence[BlockHash], data: bytes) -> memoryview:
        head = self._header(run) + b"".join(hashes)
        checksum = xxhash.xxh3_128(head)
        checksum.update(data)
        # NumPy asks for huge pages, which makes this copy twice as fast as `bytes.join`.
        parts = head, data, checksum.digest()
        return np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data

    def decode(self, run: Run, stored: memoryview) -> Contents:
        """Check an object against the run that its name gives. The data is not copied."""
        if len(stored) != self.object_bytes(run.blocks):
            raise DamagedObjectError("size")
        if _HEADER.unpack_from(stored)[:2] != (_MAGIC, VERSION):
            raise DamagedObjectError("version")
        if xxhash.xxh3_128_digest(stored[:-_CHECKSUM_BYTES]) != stored[-_CHECKSUM_BYTES:]:
            raise DamagedObjectError("checksum")
        data_at = _HEADER.size + run.blocks * HASH_BYTES
        offsets = range(_HEADER.size, data_at, HASH_BYTES)
        hashes = [bytes(stored[at : at + HASH_BYTES]) for at in offsets]
        if stored[: _HEADER.size] != self._header(run) or hashes[-1] != run.last:
            raise DamagedObjectError("name")
        return Contents(hashes, stored[data_at:-_CHECKSUM_BYTES])

    def _header(self, run: Run) -> bytes:
        shape = self.block_size, run.start, run.end, self.block_bytes
        return _HEADER.pack(_MAGIC, VERSION, *shape, self.digest, run.parent)

    def _stem(self, run: Run) -> str:
        name = f"{run.start}-{run.end}-{run.parent.hex()}-{run.last.hex()}"
        return f"{TOP_FOLDER}/v{VERSION}/{self.name}/{name}"


class ParsedPath(NamedTuple):
    version: int
    namespace: str
    block_size: int
    run: Run | None  # None in another version
    is_marker: bool
    is_unfinished: bool  # a write is under way, or was killed


def parse_path(path: str) -> ParsedPath | None:
    """None for a path that no release would have written."""
    if not (parts := _PATH.fullmatch(path)):
        return None
    version, run = int(parts[1]), None
    if version == VERSION:
        if not (name := _RUN.fullmatch(parts[4])) or int(name[1]) >= int(name[2]):
            return None
        run = Run(int(name[1]), int(name[2]), bytes.fromhex(name[3]), bytes.fromhex(name[4]))
    return ParsedPath(version, parts[2], int(parts[3]), run, parts[5] == "used", bool(parts[6]))

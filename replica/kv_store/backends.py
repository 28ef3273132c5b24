"""A folder and a bucket behind one interface, over obstore. Every call blocks."""

import asyncio
import fcntl
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, S3Store

from replica.errors import SetupError
from replica.kv_store.location import check_credentials, parse_bucket, resolve_location
from replica.kv_store.object_format import TOP_FOLDER

_CONNECT_TIMEOUT = timedelta(seconds=2)
_CALL_TIMEOUT = timedelta(seconds=30)
_ALIGNMENT = 64 << 10  # bytes, which no sector exceeds


class StoreError(Exception):
    """The store cannot be reached, or refuses. The message is one line, and holds no secret."""


class Entry(NamedTuple):
    path: str  # from the store's root
    size: int
    modified: float  # in seconds since the epoch, by the store's clock
    is_file: bool = True  # and not a link or a device


class Backend(ABC):
    """Its methods raise StoreError."""

    @property
    @abstractmethod
    def _store(self) -> LocalStore | S3Store: ...

    @abstractmethod
    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        """The size of each object, or None where there is none."""

    @abstractmethod
    def entries(self) -> list[Entry]:
        """Everything under TOP_FOLDER."""

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Delete in the order given. What is already gone is no error."""

    @abstractmethod
    def get(self, path: str, max_bytes: int) -> memoryview | None:
        """An object, or None if there is none. Of one that is too long, only some or nothing."""

    def put(self, path: str, data: memoryview, overwrite: bool = False) -> bool:
        """Write an object whole or not at all. Return False if it was there, and is left alone."""
        with _as_store_error(), suppress(AlreadyExistsError):
            if overwrite:
                obstore.put(self._store, path, data, use_multipart=False)
            else:
                obstore.put(self._store, path, data, mode="create")
            return True
        return False


class Folder(Backend):
    """obstore's own listing follows links and hides unfinished writes, so this one is by `os`."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)

    @property
    def _store(self) -> LocalStore:
        return LocalStore(self._root)

    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        with _as_store_error():
            return [*map(self._size, paths)]

    def entries(self) -> list[Entry]:
        with _as_store_error():
            return [*self._walk(TOP_FOLDER)]

    def delete(self, paths: Sequence[str]) -> None:
        with _as_store_error():
            for path in paths:
                (self._root / path).unlink(missing_ok=True)

    def get(self, path: str, max_bytes: int) -> memoryview | None:
        """Into NumPy's huge pages, and past the page cache. Filling small pages, obstore's or the
        page cache's, costs more than the read."""
        with _as_store_error(), suppress(FileNotFoundError):
            if self._size(path) is not None:
                with open(self._root / path, "rb", buffering=0) as file:
                    ask_for_direct_io(file)
                    buffer = aligned_buffer(max_bytes)
                    return buffer[: file.readinto(buffer)]
        return None

    def put(self, path: str, data: memoryview, overwrite: bool = False) -> bool:
        """obstore takes no mode, so until the `chmod` only its folder keeps a file private."""
        with _as_store_error():
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            for parent in reversed(Path(path).parents[:-1]):
                (folder := self._root / parent).mkdir(0o700, exist_ok=True)
                if folder.is_symlink():  # what lies behind it would escape the size limit
                    raise StoreError(f"{parent} is a link")
                if stat.S_IMODE(folder.stat().st_mode) & 0o077:
                    folder.chmod(0o700)
            if os.path.islink(self._root / path) or not super().put(path, data, overwrite):
                return False
            with suppress(FileNotFoundError):
                (self._root / path).chmod(0o600)
            return True

    def _size(self, path: str) -> int | None:
        with suppress(FileNotFoundError):
            status = os.lstat(f"{self._root}/{path}")
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        return None

    def _walk(self, path: str) -> Iterator[Entry]:
        with suppress(FileNotFoundError):  # another replica has deleted it
            status = os.lstat(full := f"{self._root}/{path}")
            if stat.S_ISDIR(status.st_mode):
                for name in os.listdir(full):
                    yield from self._walk(f"{path}/{name}")
            else:
                yield Entry(path, status.st_size, status.st_mtime, stat.S_ISREG(status.st_mode))


class Bucket(Backend):
    def __init__(self, bucket: str, prefix: str) -> None:
        try:
            self._s3 = S3Store(
                bucket,
                prefix=prefix or None,
                client_options={
                    "allow_http": True,  # if the endpoint says http://
                    "connect_timeout": _CONNECT_TIMEOUT,
                    "timeout": _CALL_TIMEOUT,
                },
                retry_config={"max_retries": 1, "retry_timeout": _CONNECT_TIMEOUT},
            )
        except (BaseError, ValueError) as error:
            raise SetupError(f"kv_store: an AWS_* variable is wrong: {_reason(error)}") from None

    @property
    def _store(self) -> S3Store:
        return self._s3

    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        """In one round trip."""

        async def size(path: str) -> int | None:
            with suppress(FileNotFoundError):
                return (await obstore.head_async(self._s3, path))["size"]
            return None

        async def all_sizes() -> list[int | None]:
            calls = [asyncio.create_task(size(path)) for path in paths]
            # Even after a failure, or obstore would answer the others on a loop that has closed.
            await asyncio.gather(*calls, return_exceptions=True)
            return [call.result() for call in calls]

        with _as_store_error():
            return asyncio.run(all_sizes())

    def get(self, path: str, max_bytes: int) -> memoryview | None:
        with _as_store_error(), suppress(FileNotFoundError):
            found = obstore.get(self._s3, path)  # not by a range, which an empty object refuses
            return memoryview(found.bytes() if found.meta["size"] <= max_bytes else b"")
        return None

    def entries(self) -> list[Entry]:
        with _as_store_error():
            listed = obstore.list(self._s3, TOP_FOLDER).collect()
        return [Entry(o["path"], o["size"], o["last_modified"].timestamp()) for o in listed]

    def delete(self, paths: Sequence[str]) -> None:
        with _as_store_error():
            for start in range(0, len(paths), 1000):  # one call's worth. More would go at once.
                obstore.delete(self._s3, [*paths[start : start + 1000]])


def open_backend(location: str) -> Backend:
    """Raise SetupError if the location is bad. Nothing is created or contacted yet."""
    check_credentials(location)
    bucket = parse_bucket(location)
    return Bucket(*bucket) if bucket else Folder(resolve_location(location))


def ask_for_direct_io(file: FileIO) -> None:
    """It is only a hint: macOS and some file systems have none."""
    with suppress(AttributeError, OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)


def aligned_buffer(min_bytes: int) -> memoryview:
    """Direct I/O needs its start and its length to be multiples of the disk's sector."""
    size = min_bytes + -min_bytes % _ALIGNMENT
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].data


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        raise StoreError(_reason(error)) from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # which cannot be imported
            raise
        raise StoreError("obstore has panicked: check the AWS_* variables") from None


def _reason(error: Exception) -> str:
    """Without URLs or the server's own reply, which may quote a password or a session's token."""
    text = str(error)
    summary = re.split(r"<|\n", text, maxsplit=1)[0].rstrip(": ")
    details = re.findall(r"<Code>(\w+)</Code>|kind: (Connection\w+|TimedOut)", text)[:1]
    words = [re.sub(r"\w+://\S+", "the server", summary), *map("".join, details)]
    return ": ".join(words)

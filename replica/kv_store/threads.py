"""Runs the store's blocking calls off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from replica.kv_store.backends import StoreError

T = TypeVar("T")
_MAX_CALLS = 64  # at once, with those that hang


class Threads:
    """A daemon thread for each call. A pool's threads are joined at exit, so a disk that hangs
    would keep the process from ending."""

    def __init__(self) -> None:
        self._room = asyncio.Semaphore(_MAX_CALLS)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Any failure is a StoreError. If this is cancelled, the call goes on unheard."""
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[T | StoreError] = loop.create_future()

        def end(outcome: T | StoreError) -> None:
            self._room.release()
            if not ended.cancelled():
                ended.set_result(outcome)

        def call() -> None:
            outcome: T | StoreError
            try:
                outcome = function(*arguments)
            except StoreError as error:
                outcome = error
            except BaseException as error:  # its text could hold a secret
                outcome = StoreError(type(error).__name__)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(end, outcome)

        await self._room.acquire()
        try:
            threading.Thread(target=call, name="kv_store", daemon=True).start()
        except RuntimeError as error:  # the system has no thread to give
            end(StoreError(str(error)))
        if isinstance(result := await ended, StoreError):
            raise result
        return result

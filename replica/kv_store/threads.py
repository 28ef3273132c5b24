"""Runs the store's blocking calls off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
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
        result = Future[T]()

        def call() -> None:
            try:
                result.set_result(function(*arguments))
            except StoreError as error:
                result.set_exception(error)
            except (
                BaseException
            ) as error:  # as a panic in obstore is. Its text could hold a secret.
                result.set_exception(StoreError(type(error).__name__))

        def on_end(ended: "asyncio.Future[T]") -> None:
            self._room.release()
            ended.exception()  # or asyncio logs one that its caller no longer waited for

        await self._room.acquire()
        (ending := asyncio.wrap_future(result)).add_done_callback(on_end)
        try:
            threading.Thread(target=call, name="kv_store", daemon=True).start()
        except RuntimeError as error:  # the system has no thread to give
            result.set_exception(StoreError(str(error)))
        return await asyncio.shield(ending)

"""Runs the store's blocking calls off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from replica.kv_store.backends import StoreError

T = TypeVar("T")
_MAX_CALLS = 64  # far more than run at once, unless they hang


class Threads:
    """A daemon thread for each call. A pool's threads are joined at exit, so a disk that hangs
    would keep the process from ending."""

    def __init__(self) -> None:
        self._room = threading.Semaphore(_MAX_CALLS)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """If it is cancelled, the call goes on and its result is dropped."""
        if not self._room.acquire(blocking=False):
            raise StoreError(f"{_MAX_CALLS} calls have not returned")
        result = Future[T]()
        result.set_running_or_notify_cancel()

        def call() -> None:
            try:
                result.set_result(function(*arguments))
            except Exception as error:
                result.set_exception(error)
            finally:
                self._room.release()

        threading.Thread(target=call, name="kv_store", daemon=True).start()
        return await asyncio.wrap_future(result)

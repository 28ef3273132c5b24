"""What the gateway knows of one prompt's way through the engines."""

import asyncio
import time
import uuid
from dataclasses import dataclass, field

from serve_app.client.request_state import RequestState


@dataclass(eq=False)
class AttemptState:
    """Retry state for one prompt of a request, kept across its attempts."""

    request_state: RequestState
    index: int  # of the prompt
    failures: int = 0
    waiting_since: float = field(default_factory=time.monotonic)
    next_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # of the next attempt's request
    prefer: str | None = None  # an idle replica for the next attempt
    # Of the attempt under way:
    replica: str | None = None  # None until a replica has accepted it
    sent_at: float = 0.0
    timeout: asyncio.Timeout | None = None
    queue_check: asyncio.TimerHandle | None = None

    def interrupt(self) -> None:
        """End the attempt under way, with a TimeoutError in its task."""
        if self.timeout and not self.timeout.expired():
            self.timeout.reschedule(0)

"""The engine's loop, which the server and `LLM` share: schedule, execute, update."""

from collections.abc import Callable, Iterator

from replica.engine.core import Engine
from replica.protocol.outputs import EngineOutput
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput


class EngineLoop:
    """Keeps two steps in flight, so that the worker never waits for the scheduler.

    Only the wait for the worker differs: `run` blocks, and `AsyncEngine._step_forever` awaits.
    """

    def __init__(self, engine: Engine, send: Callable[[SchedulerOutput], None]) -> None:
        self.engine, self._send = engine, send

    def submit(self) -> None:
        """Send the worker what can be scheduled now. Call it after adding or aborting a request."""
        while step := self.engine.schedule():
            self._send(step)

    def on_result(self, result: ModelRunnerOutput) -> list[EngineOutput]:
        """Take the result of the oldest step in flight, and send the next step."""
        outputs = self.engine.update_from_output(result)
        self.submit()
        return outputs

    def run(self, receive: Callable[[], ModelRunnerOutput]) -> Iterator[EngineOutput]:
        """Step until every request has finished."""
        self.submit()
        while self.engine.steps_in_flight:
            yield from self.on_result(receive())

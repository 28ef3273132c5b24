"""A worker's loop in its own process: steps in, and results out as early as they can be."""

import select

from replica.executor.channel import WorkerEnd
from replica.protocol import steps
from replica.worker.model_runner import ModelRunner

_POLL_S = 1e-4  # while the device works, for its result or for the next step


def serve_steps(worker: ModelRunner, engine: WorkerEnd, reports: bool) -> None:
    """It never returns. Of several ranks, only the first `reports`."""

    def report() -> None:
        result = worker.receive()
        if reports:
            engine.write(steps.encode(result))

    while True:
        if worker.ready():
            report()
        elif not worker.busy or select.select([engine.socket], [], [], _POLL_S)[0]:
            worker.launch(steps.decode_step(engine.read()))
            # The sampler must wait for the step ahead anyway. Reported first, that step is
            # committed, and the next is scheduled, while the sampler is being set up.
            while worker.busy:
                report()
            worker.sample()

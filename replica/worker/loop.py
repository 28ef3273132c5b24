"""The worker process's loop: it reads steps, and sends each output as soon as it is ready."""

import select

from replica.executor.channel import WorkerEnd
from replica.protocol import steps
from replica.worker.model_runner import ModelRunner

_POLL_S = 1e-4  # while the device is busy: how often to check for its output or the next step


def serve_steps(worker: ModelRunner, engine: WorkerEnd, is_driver: bool) -> None:
    """Execute steps for ever. Outputs are sent only if `is_driver`, which is true on rank 0."""

    def send_output() -> None:
        output = worker.receive()
        if is_driver:
            engine.write(steps.encode(output))

    while True:
        if worker.ready():
            send_output()
        elif not worker.busy or select.select([engine.socket], [], [], _POLL_S)[0]:
            worker.launch(steps.decode_step(engine.read()))
            # Sampling must wait for the previous step anyway. Sending that step's output first
            # lets the engine process it, and schedule the next, while the sampler is set up.
            while worker.busy:
                send_output()
            worker.sample()

"""The worker process's loop: it reads steps, and sends each output as soon as it is ready."""

import select

from replica.executor.channel import WorkerEnd
from replica.protocol import steps
from replica.worker.model_runner import ModelRunner

_POLL_S = 1e-4  # while the device is busy: how often to check for its output or the next step


def serve_steps(runner: ModelRunner, channel: WorkerEnd, is_driver: bool) -> None:
    """Execute steps for ever. Outputs are sent only if `is_driver`, which is true on rank 0."""

    def send_output() -> None:
        output = runner.receive()
        if is_driver:
            contents = output.contents
            if contents:  # they follow, as WorkerProcess expects
                output = output._replace(contents=[b""] * len(contents))
            channel.write(steps.encode(output))
            for data in contents:
                channel.write_large(data)

    def read_step() -> steps.SchedulerOutput:
        step = steps.decode_step(channel.read())
        if not step.transfers:
            return step
        filled = [t if t.sources else t._replace(data=channel.read_large()) for t in step.transfers]
        return step._replace(transfers=filled)

    while True:
        if runner.ready():
            send_output()
        elif not runner.busy or select.select([channel.socket], [], [], _POLL_S)[0]:
            runner.launch(read_step())
            # Sampling must wait for the previous step anyway. Sending that step's output first
            # lets the engine process it, and schedule the next, while the sampler is set up.
            while runner.busy:
                send_output()
            runner.sample()

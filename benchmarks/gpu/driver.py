"""An engine and its worker in this process, on dummy weights, with two steps in flight."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.gpu import profiling
from replica.engine.core import Engine
from replica.input_processor import make_request
from replica.model_config.spec import ModelSpec, resolve
from replica.protocol.outputs import EngineOutput
from replica.settings import Settings
from replica.worker.model_runner import ModelRunner
from warmroute_kernels.interface import Kernels


def dummy_spec(config: dict[str, Any], **settings: Any) -> ModelSpec:
    with tempfile.TemporaryDirectory() as folder:
        return dummy_spec_in(folder, config, **settings)


def dummy_spec_in(folder: str, config: dict[str, Any], **settings: Any) -> ModelSpec:
    """For a worker process, which reads the folder again, and would ask the hub if it were gone."""
    Path(folder, "config.json").write_text(json.dumps(config))
    chosen: dict[str, Any] = {"device": "cuda", "load_format": "dummy"} | settings
    return resolve(Settings(model=folder, **chosen))


class Driver:
    def __init__(self, spec: ModelSpec, kernels: Kernels | None = None) -> None:
        self.spec, self.worker, self._names = spec, ModelRunner(spec, kernels), count()
        self.engine = Engine(spec, self.worker.info, time.monotonic)
        self.outputs: dict[str, list[EngineOutput]] = defaultdict(list)

    def add(self, prompt: list[int] | bytes, **options: Any) -> str:
        name, chosen = str(next(self._names)), dict(ignore_eos=True, **options)
        self.engine.add_request(make_request(self.spec, name, prompt, chosen))
        return name

    def step(self) -> bool:
        while step := self.engine.schedule():
            self.worker.send(step)
        if not self.engine.steps_in_flight:
            return False
        for output in self.engine.update_from_output(self.worker.receive()):
            assert output.finish != "error", "the logits are not finite"
            self.outputs[output.request_id].append(output)
        return True

    def drain(self) -> None:
        while self.step():
            pass

    def run_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            assert self.step(), "the requests ended too soon"

    def cancel(self, names: list[str]) -> None:
        for name in names:
            self.engine.abort_request(name)
        self.drain()

    def profiled(self) -> AbstractContextManager[None]:
        return profiling.profiled()

    def tokens(self, name: str) -> list[int]:
        return [token for output in self.outputs[name] for token in output.tokens]

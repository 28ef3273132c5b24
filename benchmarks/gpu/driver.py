"""Runs an engine and its model runner in this process, a step at a time."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.gpu import profiling
from replica.engine.core import Engine
from replica.engine.loop import EngineLoop
from replica.input_processor import make_request
from replica.model_config.spec import ModelSpec, resolve
from replica.protocol.namespace import CacheNamespace
from replica.protocol.outputs import EngineOutput
from replica.settings import Settings
from replica.worker.model_runner import ModelRunner
from warmroute_kernels.interface import Kernels


def dummy_spec(config: dict[str, Any], **settings: Any) -> ModelSpec:
    """The spec of a model with this config.json and dummy weights."""
    with tempfile.TemporaryDirectory() as folder:
        return dummy_spec_in(folder, config, **settings)


def dummy_spec_in(folder: str, config: dict[str, Any], **settings: Any) -> ModelSpec:
    """Like `dummy_spec`, but in a folder that the caller keeps.

    A worker process reads the folder again, and would look on the hub if it were gone.
    """
    Path(folder, "config.json").write_text(json.dumps(config))
    chosen: dict[str, Any] = {"device": "cuda", "load_format": "dummy"} | settings
    return resolve(Settings(model=folder, **chosen))


class Driver:
    """An engine and its worker, with the outputs so far by request id."""

    def __init__(self, spec: ModelSpec, kernels: Kernels | None = None) -> None:
        self.spec, self.worker, self._request_ids = spec, ModelRunner(spec, kernels), count()
        self.outputs: dict[str, list[EngineOutput]] = defaultdict(list)
        self.reset_engine(spec)

    def reset_engine(self, spec: ModelSpec) -> None:
        """Start a new engine with an empty prefix cache, keeping the loaded worker."""
        self.engine = Engine(spec, self.worker.info, time.monotonic)
        self._loop = EngineLoop(self.engine, self.worker.send)

    def add(self, prompt: list[int] | bytes, model: str | None = None, **options: Any) -> str:
        """Add a request that ignores EOS, and return its id. `model` may name an adapter."""
        request_id, options = str(next(self._request_ids)), dict(ignore_eos=True, **options)
        digests = {adapter.name: adapter.digest for adapter in self.spec.adapters}
        namespace = CacheNamespace(adapter=digests[model] if model else "")
        request = make_request(self.spec, request_id, prompt, options, namespace=namespace)
        self.engine.add_request(request)
        return request_id

    def step(self) -> bool:
        """Wait for the oldest step in flight. Return False if there was nothing to run.

        Unlike `EngineLoop.step`, it leaves scheduling the next step to the next call.
        """
        self._loop.submit()
        if not self.engine.steps_in_flight:
            return False
        self._record(self.engine.update_from_output(self.worker.receive()))
        return True

    def drain(self) -> None:
        self._record(self._loop.run(self.worker.receive))

    def run_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            assert self.step(), "the requests ended too soon"

    def cancel(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self.engine.abort_request(request_id)
        self.drain()

    def profiled(self) -> AbstractContextManager[None]:
        return profiling.profiled()

    def tokens(self, request_id: str) -> list[int]:
        return [token for output in self.outputs[request_id] for token in output.tokens]

    def _record(self, outputs: Iterable[EngineOutput]) -> None:
        for output in outputs:
            assert output.finish != "error", "the logits are not finite"
            self.outputs[output.request_id].append(output)

"""The gateway's real path for a request, with given answers and a cache that never evicts."""

import asyncio
import json
from functools import partial
from os.path import commonprefix
from typing import NamedTuple
from unittest.mock import patch

from replica.protocol.outputs import EngineOutput, EngineUpdate
from replica.protocol.requests import GenerationRequest
from replica.structured_output.checker import GrammarChecker
from router.view import FleetView
from serve_app.api.registry import GENERATION_APIS
from serve_app.api.renderer import Renderer
from serve_app.client.request_state import RequestState
from serve_app.observability.aggregator_client import InProcessAggregator
from serve_app.observability.meters import Meters
from serve_app.observability.misses import classifier
from serve_app.observability.request_observer import RequestObserver

BLOCK = 16


class Turn(NamedTuple):
    reply: dict
    prompt: list
    lost: int  # tokens in the full blocks of the turn before, that this one did not reuse
    request: GenerationRequest
    answer: list


class Fleet:
    """What gateways share."""

    def __init__(self):
        self.aggregator, self.cached = InProcessAggregator(), [[]]


class Gateway:
    def __init__(self, spec):
        with patch.object(GrammarChecker, "prepare"):  # its process takes a second to start
            self.renderer = Renderer(spec)

    def join(self, fleet):
        self._fleet, self._meters = fleet, Meters([])
        self.renderer.replayer.memory.share(fleet.aggregator)
        settings = self.renderer.spec.settings
        self._classifier = classifier.MissClassifier(settings, fleet.aggregator, self._meters)
        return self

    async def send(self, client, speak):
        """`speak` gives the answer's tokens, from its parser's config."""
        renderer, cache = self.renderer, self._fleet.cached
        api = next(api for api in GENERATION_APIS if api.path == client.path)
        body = api.body.parse(json.loads(json.dumps(client.body)))
        (prompt,) = await asyncio.to_thread(body.render, renderer)
        tokens, answer = list(prompt.request.prompt), speak(prompt.parser_config)
        hits = [len(commonprefix([tokens, old])) // BLOCK * BLOCK for old in cache]  # noqa: RUF071
        lost = len(cache[-1]) // BLOCK * BLOCK - hits[-1]
        cache.append(tokens + answer[:-1])

        observer = RequestObserver(self._meters, self._classifier, FleetView())
        observer.on_rendered([prompt.origin])
        observer.on_send(0, prompt.request)
        processor = renderer.output_processor(prompt)
        state = RequestState([processor], observer, partial(renderer.remember, prompt, processor))
        output = EngineOutput("a", 0, answer, (), (), max(hits), "stop")
        with patch.object(classifier, "_ANSWER_WAIT_S", 60):
            state.add(0, EngineUpdate("r", True, [output], None), 0)
        reply = b"".join(api.formatter(body, [prompt], renderer).reply(await state.result()))
        await asyncio.gather(*self._classifier._tasks)
        return Turn(json.loads(reply), tokens, lost, prompt.request, answer)

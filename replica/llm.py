"""Offline generation in this process, with no server."""

import operator
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from tqdm.auto import tqdm

from replica.engine.core import Engine
from replica.errors import RequestError
from replica.executor.blocking import BlockingWorker
from replica.input_processor import Options, make_request
from replica.kv_cache.warm_prompts import pin_warm_prompts
from replica.model_config.spec import resolve
from replica.protocol import EngineOutput, Logprobs
from replica.settings import Settings
from replica.text.chat import Chat, ChatRenderer
from replica.text.output_processor import Choice, OutputProcessor
from replica.text.tokenizer import Tokenizer
from replica.text.tool_formats import Message
from replica.text.warm_prompts import with_warm_prompts
from replica.worker.model_runner import ModelRunner


@dataclass(frozen=True)
class Completion:
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[Logprobs]
    cached_tokens: int
    choices: list[Choice]

    @property
    def text(self) -> str:
        return self.choices[0].text


class LLM:
    """A model and its prefix cache. Keyword arguments are the server's settings.

    >>> llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> llm.generate(["The capital of France is"], max_tokens=8, temperature=0)[0].text
    """

    def __init__(self, model: str, **settings: Any) -> None:
        self._spec = with_warm_prompts(resolve(Settings(model=str(model), **settings)))
        files = self._spec.files()
        self._tokenizer = Tokenizer(files) if files.tokenizer() else None
        parallel = self._spec.settings.tensor_parallel_size > 1
        self._worker = BlockingWorker(self._spec) if parallel else ModelRunner(self._spec)
        self._engine: Engine | None = None
        self._started()

    def generate(
        self,
        prompts: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        progress: bool = True,
        **options: Any,
    ) -> list[Completion]:
        """Continue a prompt, or each of a list: a text or token ids. Options are a request's."""
        batch: Any = prompts
        if isinstance(prompts, str) or (len(prompts) and not hasattr(prompts[0], "__len__")):
            batch = [prompts]
        encoded = [
            self._text().encode(p) if isinstance(p, str) else list(map(operator.index, p))
            for p in batch
        ]
        form = options.pop("response_format", None)
        chosen, answers, grammar = Options(**options), [], self._chats.grammar(form) if form else ""
        tokenizer = self._text() if chosen.stops else self._tokenizer
        end_token = tokenizer.end_token if tokenizer else None
        for index, prompt in enumerate(encoded):
            request = make_request(self._spec, end_token, str(index), prompt, chosen, grammar)
            answers.append(OutputProcessor(request, tokenizer, chosen.stops))
        return self._run(answers, progress)

    def chat(
        self,
        conversations: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        progress: bool = True,
        **options: Any,
    ) -> list[Completion]:
        """Answer a list of messages, or each of several such lists."""
        batch: Any = conversations
        if conversations and isinstance(conversations[0], dict):
            batch = [conversations]
        asked = {f.name: options.pop(f.name, None) for f in fields(Chat)}
        asked = {name: value for name, value in asked.items() if value is not None}
        turns = ([m | {"content": m.get("content") or ""} for m in messages] for messages in batch)
        chats, chosen = (Chat(messages=messages, **asked) for messages in turns), Options(**options)
        answers = [self._chats.answer(chat, chosen, str(index)) for index, chat in enumerate(chats)]
        return self._run(answers, progress)

    @cached_property
    def _chats(self) -> ChatRenderer:
        return ChatRenderer(self._spec, self._text())

    def _started(self) -> Engine:
        if self._engine is None:
            while self._worker.busy:  # with the steps of a call that was interrupted
                self._worker.receive()
            engine = Engine(self._spec, self._worker.info, time.monotonic)
            for request in pin_warm_prompts(self._spec, engine.cache):
                engine.add(request)
            deque(self._outputs(engine), 0)
            self._engine = engine
        return self._engine

    def _outputs(self, engine: Engine) -> Iterator[EngineOutput]:
        while True:
            while step := engine.schedule():
                self._worker.send(step)
            if not engine.steps_in_flight:
                return
            yield from engine.commit(self._worker.receive())

    def _text(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("The model has no tokenizer, so it takes and gives only token ids.")
        return self._tokenizer

    def _run(self, listed: list[OutputProcessor], progress: bool) -> list[Completion]:
        answers, engine = {answer.request.id: answer for answer in listed}, self._started()
        try:
            for answer in answers.values():
                engine.add(answer.request)
            with tqdm(total=len(answers), unit="prompt", disable=not progress) as bar:
                self._drain(engine, answers, bar)
        except BaseException:
            # An interrupted step leaves the two out of step, so both start afresh.
            self._engine = None
            raise
        return [
            Completion(a.request.prompt, a.prompt_logprobs, a.cached_tokens, a.choices)
            for a in answers.values()
        ]

    def _drain(self, engine: Engine, answers: dict[str, OutputProcessor], bar: "tqdm[Any]") -> None:
        tokens = 0
        for output in self._outputs(engine):
            answer = answers[output.request_id]
            if answer.add(output):
                engine.cancel(output.request_id, output.choice)
            tokens += len(output.tokens)
            bar.set_postfix_str(f"{tokens} tokens out", refresh=False)
            bar.update(int(answer.finished))

"""Offline generation in this process, with no server."""

import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from tqdm.auto import tqdm

from replica.engine.core import Engine
from replica.engine.loop import EngineLoop
from replica.errors import RequestError, SetupError
from replica.executor.blocking import BlockingWorker
from replica.input_processor import check_options, make_request
from replica.kv_cache.warm_prompts import pin_warm_prompts
from replica.model_config.spec import resolve
from replica.protocol.namespace import SHARED, CacheNamespace
from replica.protocol.outputs import Logprobs
from replica.settings import Settings
from replica.text.chat import ChatRenderer
from replica.text.messages import Chat, Message
from replica.text.output_processor import Choice, OutputProcessor
from replica.text.tokenizer import Tokenizer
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
        if settings.get("kv_store"):
            raise SetupError("LLM has no background work, so kv_store is only for a server")
        if settings.get("extra_models"):
            raise SetupError("extra_models is only for a server: make an LLM for each model")
        self._spec = with_warm_prompts(resolve(Settings(model=str(model), **settings)))
        files = self._spec.files()
        self._tokenizer = Tokenizer(files) if files.tokenizer() else None
        parallel = self._spec.settings.tensor_parallel_size > 1
        self._worker = BlockingWorker(self._spec) if parallel else ModelRunner(self._spec)
        self._loop: EngineLoop | None = None
        self._engine_loop()

    def generate(
        self,
        prompts: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        progress: bool = True,
        model: str | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Continue a prompt, or each of a list: a text or token ids. Options are a request's.

        `model` may name an adapter of `lora_modules`.
        """
        namespace = self._namespace(model)
        batch: Any = prompts
        if isinstance(prompts, str) or (len(prompts) and not hasattr(prompts[0], "__len__")):
            batch = [prompts]
        encoded = [
            self._require_tokenizer().encode(p)
            if isinstance(p, str)
            else list(map(operator.index, p))
            for p in batch
        ]
        form = options.pop("response_format", None)
        checked = check_options(options)
        tokenizer = self._require_tokenizer() if checked.sampling["stop"] else self._tokenizer
        grammar = self._renderer.grammar(form) if form else ""
        end_token = tokenizer.end_token if tokenizer else None
        requests = (
            make_request(
                self._spec, str(index), prompt, checked, grammar, end_token, namespace=namespace
            )
            for index, prompt in enumerate(encoded)
        )
        return self._run([OutputProcessor(request, tokenizer) for request in requests], progress)

    def chat(
        self,
        conversations: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        progress: bool = True,
        model: str | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Answer a list of messages, or each of several such lists."""
        namespace = self._namespace(model)
        batch: Any = conversations
        if conversations and isinstance(conversations[0], dict):
            batch = [conversations]
        given = {field.name: options.pop(field.name, None) for field in fields(Chat)}
        chat_fields = {name: value for name, value in given.items() if value is not None}
        check_options(options)
        tokenizer, processors = self._require_tokenizer(), []
        for index, messages in enumerate(batch):
            messages = [message | {"content": message.get("content") or ""} for message in messages]
            chat = Chat(messages=messages, **chat_fields)
            rendered = self._renderer.render(chat, options.get("max_tokens"))
            request = rendered.to_request(
                self._spec, str(index), options, tokenizer.end_token, namespace=namespace
            )
            config, opens_text = rendered.parser_config, not chat.continue_final_message
            processors.append(
                OutputProcessor(request, tokenizer, opens_text=opens_text, parser_config=config)
            )
        return self._run(processors, progress)

    def _namespace(self, model: str | None) -> CacheNamespace:
        digests = {adapter.name: adapter.digest for adapter in self._spec.adapters}
        if model is None or model in self._spec.names:
            return SHARED
        if model not in digests:
            names = ", ".join(map(repr, (*self._spec.names, *digests)))
            raise RequestError(f"The model {model!r} does not exist: use one of {names}.", "model")
        return CacheNamespace(adapter=digests[model])

    def _run(self, processors: list[OutputProcessor], progress: bool) -> list[Completion]:
        by_id = {processor.request.id: processor for processor in processors}
        loop, tokens = self._engine_loop(), 0
        for adapter in {processor.request.namespace.adapter for processor in processors}:
            if adapter and adapter not in loop.engine.load().loaded_adapters:
                self._worker.stage_adapter(adapter)
        try:
            for request_id, processor in by_id.items():
                loop.engine.add_request(processor.remaining_request(request_id))
            with tqdm(total=len(processors), unit="prompt", disable=not progress) as bar:
                for output in loop.run(self._worker.receive):
                    processor = by_id[output.request_id]
                    if processor.add(output):  # a stop string, which the engine knows nothing of
                        loop.engine.abort_request(output.request_id, output.choice)
                    tokens += len(output.tokens)
                    bar.set_postfix_str(f"{tokens} tokens out", refresh=False)
                    bar.update(int(processor.finished))
        except BaseException:
            # After an interruption the engine and the worker may disagree, so both start afresh.
            self._loop = None
            raise
        return [
            Completion(list(p.request.prompt), p.prompt_logprobs, p.cached_tokens, p.choices)
            for p in processors
        ]

    def _engine_loop(self) -> EngineLoop:
        """Start an engine and compute the warm prompts, unless there is one."""
        if self._loop is None:
            while self._worker.busy:  # with the steps of a call that was interrupted
                self._worker.receive()
            engine = Engine(self._spec, self._worker.info, time.monotonic)
            for request in pin_warm_prompts(self._spec, engine.block_pool):
                engine.add_request(request)
            loop = EngineLoop(engine, self._worker.send)
            for _ in loop.run(self._worker.receive):
                pass
            self._loop = loop
        return self._loop

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._spec, self._require_tokenizer())

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("The model has no tokenizer, so it takes and gives only token ids.")
        return self._tokenizer

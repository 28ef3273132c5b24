"""Compiles grammars with llguidance: in a gateway to validate them, in a worker to mask logits."""

import re
import threading
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING

from replica.errors import RequestError
from replica.model_config.spec import ModelSpec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The compiler recurses along `$ref`s, and a stack overflow would kill the process. This holds the
# longest chain that `replica.structured_output.grammar` lets through.
_STACK_BYTES = 512 << 20
_STACK_LOCK = threading.Lock()
# The parts of llguidance's errors that point into our grammar, which the user never sees.
_ERROR_LOCATION = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|\n<non-.*", re.S
)


class GrammarCompiler:
    """Thread-safe. Compiling does not hold the GIL for long."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    def prepare(self) -> None:
        """Build the vocabulary now. That holds the GIL, so a server does it before streaming."""
        _ = self.vocabulary

    @cached_property
    def vocabulary(self) -> "LLTokenizer | str":
        """llguidance's tokenizer, or the reason why it cannot be built."""
        try:
            from llguidance import LLTokenizer

            if (path := self._spec.files().find("tokenizer.json")) is None:
                return "the model has no tokenizer.json"
            size, ends = self._spec.architecture.vocab_size, list(self._spec.end_tokens)
            return LLTokenizer(path.read_text("utf-8"), n_vocab=size, eos_token=ends or None)
        except (ImportError, ValueError) as error:
            return str(error)

    def compile(self, grammar: str, param: str | None = None) -> "LLMatcher":
        """Return a matcher at the start of a Lark grammar."""
        if isinstance(vocabulary := self.vocabulary, str):
            raise RequestError(f"Answers cannot be constrained: {vocabulary}.", param)
        from llguidance import LLMatcher, LLParserLimits

        compiled = Future[LLMatcher]()

        def run() -> None:
            try:
                limits = LLParserLimits(verbose_errors=False)
                matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
                matcher.compute_bitmask()  # detects a grammar that accepts nothing
                compiled.set_result(matcher)
            except BaseException as error:
                compiled.set_exception(error)

        with _STACK_LOCK:
            previous_size = threading.stack_size(_STACK_BYTES)
            try:
                threading.Thread(target=run, daemon=True).start()
            finally:
                threading.stack_size(previous_size)
        if error := compiled.result().get_error():
            cause = " ".join(_ERROR_LOCATION.sub("", error).split()).partition(". Enable")[0]
            cause = "no value satisfies it" if cause.startswith("NoExtension") else cause
            raise RequestError(f"The JSON schema is not supported: {cause:.500}", param)
        return compiled.result()

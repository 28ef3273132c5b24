"""A caller's generation options: checked, completed with the model's defaults, made a Request."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real

from replica.errors import RequestError
from replica.model_config.spec import ModelSpec
from replica.protocol import (
    GenerationRequest,
    SamplingParams,
    check_request,
    hash_request,
    root_hash,
)

_INT_MAX = 2**31 - 1
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, 128),
    "max_tokens": (Integral, 0, _INT_MAX),
    "min_tokens": (Integral, 0, _INT_MAX),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "top_k": (Integral, -1, _INT_MAX),
    "logprobs": (Integral, 0, 20),
    "prompt_logprobs": (Integral, 0, 20),
    "temperature": (Real, 0, 2),
    "top_p": (Real, 0, 1),
    "length_penalty": (Real, -10, 10),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
}
# Beams are ranked by the model's own logprobs.
_NOT_FOR_BEAMS = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
_NOT_FOR_BEAMS |= {"min_tokens": 0, "logit_bias": 0}
# A grammar decides when its answer may end.
_NOT_FOR_GRAMMARS = "min_tokens", "ignore_eos", "use_beam_search"
_MAX_STOPS, _LONGEST_STOP, _MAX_STOP_TOKENS, _LONGEST_SALT = 64, 1024, 1024, 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    """None means the model's default, or else the value that has no effect."""

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if getattr(self, name) is not None:
                _check_range(name, getattr(self, name), *limits)
        for bias in (self.logit_bias or {}).values():
            _check_range("logit_bias", bias, Real, -100, 100)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens.", "min_tokens")
        if self.length_penalty not in (None, 1) and not self.use_beam_search:
            raise RequestError("length_penalty needs use_beam_search.", "length_penalty")
        for name, neutral in _NOT_FOR_BEAMS.items() if self.use_beam_search else ():
            if getattr(self, name) and getattr(self, name) != neutral:
                raise RequestError(f"{name} cannot be used with use_beam_search.", name)
        check_count("stop", len(self.stops), _MAX_STOPS, "strings")
        longest = max(map(len, self.stops), default=0)
        check_count("stop", longest, _LONGEST_STOP, "characters in a string")
        check_count("stop_token_ids", len(self.stop_token_ids or ()), _MAX_STOP_TOKENS, "ids")
        check_count("cache_salt", len(self.cache_salt or ""), _LONGEST_SALT, "characters")

    @property
    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


def check_count(name: str, count: int, most: int, unit: str) -> None:
    if count > most:
        raise RequestError(f"{name} may have {most} {unit} at most, and has {count}.", name)


def _check_range(name: str, value: float, kind: type, low: float, high: float) -> None:
    if not isinstance(value, kind) or not low <= value <= high:
        what = "a whole number" if kind is Integral else "a number"
        raise RequestError(f"{name} must be {what} from {low} to {high}.", name)


def make_request(
    spec: ModelSpec,
    end_token: int | None,
    request_id: str,
    prompt: list[int] | bytes,
    options: Options,
    grammar: str = "",
) -> GenerationRequest:
    """A prompt is tokens, or embeddings. The tokenizer's `end_token` also ends an answer."""
    embeds = b""
    if isinstance(prompt, bytes):
        embeds, prompt = prompt, [0] * (len(prompt) // 4 // spec.architecture.embedding_size)
    given = {f.name: v for f in fields(options) if (v := getattr(options, f.name)) is not None}
    defaults, vocab_size = dict(spec.defaults), spec.architecture.vocab_size
    if "max_tokens" in defaults:  # a default must not make a long prompt an error
        defaults["max_tokens"] = max(1, min(defaults["max_tokens"], spec.max_length - len(prompt)))
    length_penalty = float(given.get("length_penalty", 1)) if options.use_beam_search else None
    if options.use_beam_search:
        defaults = {name: value for name, value in defaults.items() if name not in _NOT_FOR_BEAMS}
    if grammar:
        defaults.pop("min_tokens", None)
        for name in filter(given.get, _NOT_FOR_GRAMMARS):
            reason = "response_format, a forced tool call or a strict tool"
            raise RequestError(f"{name} cannot be used with {reason}.", name)
    chosen = defaults | given
    ends = () if options.ignore_eos else (*spec.end_tokens, end_token)
    stop_ids = {token for token in ends if token is not None and 0 <= token < vocab_size}
    stop_ids.update(map(int, options.stop_token_ids or ()))
    numbers = {
        name: int(value) if _RANGES[name][0] is Integral else float(value)
        for name, value in chosen.items()
        if name in _RANGES and name in SamplingParams._fields
    }
    sampling = SamplingParams()._replace(**numbers)  # type: ignore[arg-type]
    sampling = sampling._replace(
        # Every request has a seed, so that it can be resumed anywhere.
        seed=secrets.randbits(64) if options.seed is None else sampling.seed % 2**64,
        top_k=max(0, sampling.top_k),
        stop_token_ids=tuple(sorted(stop_ids)),
        grammar=grammar,
        logit_bias=tuple((int(t), float(b)) for t, b in (options.logit_bias or {}).items()),
    )
    outputs: dict[int, list[int]] = {choice: [] for choice in range(options.n or 1)}
    salt = options.cache_salt or ""
    request = GenerationRequest(
        request_id, spec.tokenizer_fingerprint, spec.fingerprint, prompt, sampling, outputs, salt
    )
    request = replace(request, embeds=embeds, length_penalty=length_penalty)
    check_request(request, vocab_size, spec.max_length, "The model's maximum context length")
    if not spec.settings.enable_prefix_caching:
        return request
    root = root_hash(spec.fingerprint, salt)
    return replace(request, hashes=hash_request(request, prompt, root, 0, spec.settings.block_size))

"""Makes a GenerationRequest from a prompt, a caller's options and the model's defaults."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from replica.errors import RequestError, check_count
from replica.memo import NO_MEMO, Memo
from replica.model_config.spec import ModelSpec
from replica.prompt_hashes import hash_prompt
from replica.protocol.namespace import SHARED, CacheNamespace
from replica.protocol.requests import GenerationRequest, check_request
from replica.protocol.sampling_params import NOT_FOR_BEAMS, RANGES, SamplingParams, parse_options
from replica.protocol.token_ids import token_ids

# A grammar decides when its answer may end.
_NOT_FOR_GRAMMARS = "min_tokens", "ignore_eos", "use_beam_search"
_MAX_SALT_LENGTH = 1024


class CheckedOptions(NamedTuple):
    sampling: dict[str, Any]  # values for SamplingParams
    cache_salt: str


def check_options(options: Mapping[str, Any]) -> CheckedOptions:
    """Options are the fields of SamplingParams, and `cache_salt`."""
    salt = options.get("cache_salt") or ""
    check_count("cache_salt", len(salt), _MAX_SALT_LENGTH, "characters")
    sampling = {name: value for name, value in options.items() if name != "cache_salt"}
    return CheckedOptions(parse_options(sampling), salt)


def make_request(
    spec: ModelSpec,
    request_id: str,
    prompt: Sequence[int] | bytes,
    options: Mapping[str, Any] | CheckedOptions,
    grammar: str = "",
    end_token: int | None = None,
    ceiling: bool = False,
    memo: Memo = NO_MEMO,
    namespace: CacheNamespace = SHARED,
) -> GenerationRequest:
    """`prompt` is token ids, or float32 embeddings. `end_token` is the tokenizer's EOS.

    With `ceiling`, a `max_tokens` beyond the room left is not refused.
    A caller with many prompts gives CheckedOptions, since a large `logit_bias` is slow to check.
    `namespace` has the caller's group and adapter, and gets its salt from the options.
    """
    if not isinstance(options, CheckedOptions):
        options = check_options(options)
    embeds = b""
    if isinstance(prompt, bytes):
        if not spec.architecture.takes_embeddings:
            reason = "This model's layers have embeddings of their own, so it needs token ids."
            raise RequestError(reason, "prompt_embeds")
        embeds, prompt = prompt, [0] * (len(prompt) // 4 // spec.architecture.embedding_size)
    sampling = _sampling_params(spec, options.sampling, len(prompt), grammar, end_token, ceiling)
    request = GenerationRequest(
        id=request_id,
        tokenizer_fingerprint=spec.tokenizer_fingerprint,
        fingerprint=spec.fingerprint,
        prompt=prompt,
        sampling=sampling,
        outputs={choice: [] for choice in range(sampling.n)},
        namespace=namespace._replace(salt=options.cache_salt),
        embeds=embeds,
        max_tokens_is_ceiling=ceiling,
    )
    check_request(request, spec.architecture.vocab_size, spec.max_length, spec.max_length_note)
    request = replace(request, prompt=token_ids(prompt))  # the ids are in range
    if spec.settings.enable_prefix_caching:
        request = replace(request, hashes=hash_prompt(spec, request, memo))
    return request


def _sampling_params(
    spec: ModelSpec,
    given: dict[str, Any],
    prompt_length: int,
    grammar: str,
    end_token: int | None,
    ceiling: bool,
) -> SamplingParams:
    defaults = {name: RANGES[name].convert(value) for name, value in spec.defaults.items()}
    # Every request has a seed, so that it can be resumed on any replica.
    defaults["seed"] = secrets.randbits(64)
    room = max(1, spec.max_length - prompt_length)
    if "max_tokens" in defaults:  # a default must not make a long prompt an error
        defaults["max_tokens"] = min(defaults["max_tokens"], room)
    if ceiling and given.get("max_tokens"):
        given = given | {"max_tokens": min(given["max_tokens"], room)}
    if given["use_beam_search"]:
        defaults = {name: value for name, value in defaults.items() if name not in NOT_FOR_BEAMS}
    if grammar:
        defaults.pop("min_tokens", None)
        for name in filter(given.get, _NOT_FOR_GRAMMARS):
            reason = "response_format, a forced tool call or a strict tool"
            raise RequestError(f"{name} cannot be used with {reason}.", name)

    params = SamplingParams(**defaults | given)
    ends = () if params.ignore_eos else (*spec.end_tokens, end_token)
    vocab_size = spec.architecture.vocab_size
    end_ids = {token for token in ends if token is not None and 0 <= token < vocab_size}
    return params._replace(
        seed=params.seed % 2**64,
        top_k=max(0, params.top_k),
        stop_token_ids=tuple(sorted(end_ids.union(params.stop_token_ids))),
        grammar=grammar,
    )

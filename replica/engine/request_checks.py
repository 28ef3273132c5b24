"""What an engine checks of a request before it accepts it."""

from replica.errors import RequestError
from replica.model_config.spec import ModelSpec
from replica.protocol.requests import GenerationRequest, check_request


def checked_max_length(request: GenerationRequest, spec: ModelSpec, cache_tokens: int) -> int:
    """Return the length at which the request's sequences end, or raise RequestError."""
    if request.tokenizer_fingerprint != spec.tokenizer_fingerprint:
        raise RequestError("The request was prepared for another model.", "model")
    if (digest := request.namespace.adapter) and all(a.digest != digest for a in spec.adapters):
        raise RequestError("The request was prepared for another adapter.", "model")
    embeds_size = 4 * len(request.prompt) * spec.architecture.embedding_size
    if request.embeds and len(request.embeds) != embeds_size:
        raise RequestError("The embeddings are for another model.", "prompt_embeds")
    room, note = spec.max_length, ""
    if cache_tokens < room:
        room, note = cache_tokens, " That is the size of the KV cache (kv_cache_tokens)."
    check_request(request, spec.architecture.vocab_size, room, note)
    wanted = request.sampling.max_tokens
    max_length = room if wanted is None else min(room, len(request.prompt) + wanted)
    if len(request.prompt) + max(map(len, request.outputs.values())) > max_length:
        raise RequestError(f"The answer has outgrown this replica's {room} tokens.{note}")
    return max_length

"""/v1/models."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from serve_app.api.responses.codex_catalog import catalog

_CREATED = int(time.time())


class ModelCard(NamedTuple):
    name: str
    max_length: int
    parent: str | None = None  # the base model, if it is a LoRA adapter


def model_list(cards: list[ModelCard], query: Mapping[str, str]) -> dict[str, Any]:
    """One list for OpenAI's and Anthropic's clients. Only Codex sends a `client_version`."""
    listed = {
        "object": "list",
        "data": [*map(describe_model, cards)],
        "has_more": False,
        "first_id": cards[0].name if cards else None,
        "last_id": cards[-1].name if cards else None,
    }
    lengths = {card.name: card.max_length for card in cards}
    return listed | {"models": catalog(lengths)} if "client_version" in query else listed


def describe_model(card: ModelCard) -> dict[str, Any]:
    return {
        "id": card.name,
        "object": "model",
        "created": _CREATED,
        "owned_by": "warmroute",
        "max_model_len": card.max_length,
        **({"parent": card.parent} if card.parent else {}),
        # Anthropic's
        "type": "model",
        "display_name": card.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_CREATED)),
        "lifecycle": "active",
        "max_input_tokens": card.max_length,
        "max_tokens": card.max_length,
    }

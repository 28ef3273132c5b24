"""One engine, with no Ray in it. `LLM` is its public name."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replica.llm import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> Any:
    # On demand, so that importing `replica.protocol` loads no torch.
    if name == "LLM":
        from replica.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

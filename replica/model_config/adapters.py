"""The LoRA adapters of `lora_modules`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdapterSpec:
    name: str  # what a request gives as its `model`
    digest: str  # of its contents, and not of its name or its place. Block hashes cover it.
    source: str = ""  # a folder or a hub name

"""The LoRA adapters of `lora_modules`: where each one is, and a digest of what it computes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from replica.errors import SetupError
from replica.logger import logger
from replica.model_config.files import ModelFiles
from replica.model_config.fingerprint import digest_of, file_digest
from replica.model_config.peft_format import CONFIG, WEIGHTS, LoraModule, check_config, read_modules

_FORMS = 'NAME=PATH, a folder, a hub name, or {"name": NAME, "path": PATH}'


@dataclass(frozen=True)
class AdapterSpec:
    name: str  # what a request gives as its `model`
    digest: str  # of its contents, and not of its name or its place. Block hashes cover it.
    source: str = ""  # an absolute folder or a hub name
    revision: str | None = None  # the hub's commit
    weights_digest: str = ""  # of the file, which a worker checks each time it reads it
    # With these a worker sizes its slots, so it starts even if an adapter's files have gone.
    modules: tuple[LoraModule, ...] = field(default=(), repr=False)

    @property
    def num_parameters(self) -> int:
        return sum(module.rank * (module.inputs + module.outputs) for module in self.modules)

    def weights(self) -> Path:
        """Find the file, and download it if need be."""
        if self.revision is None:
            return Path(self.source, WEIGHTS)
        return _weights_of(ModelFiles(self.source, self.revision, CONFIG))


def resolve_adapters(entries: Sequence[str], model_names: Sequence[str]) -> tuple[AdapterSpec, ...]:
    """Fetch and check each adapter. The worker checks it against the model's layers."""
    if not isinstance(entries, list | tuple):
        raise SetupError(f"lora_modules must be a list, each entry being {_FORMS}")
    adapters: dict[str, AdapterSpec] = {}
    # Most have the same modules. As one object, they are pickled once.
    shared: dict[tuple[LoraModule, ...], tuple[LoraModule, ...]] = {}
    for name, source in map(_name_and_source, entries):
        if name in adapters or name in model_names:
            other = "another adapter" if name in adapters else "the model"
            raise SetupError(f"lora_modules: {name!r} is also the name of {other}")
        try:
            adapter = _read_adapter(name, source)
        except (SetupError, OSError) as error:
            raise SetupError(f"lora_modules: the adapter {name!r}: {error}") from None
        modules = shared.setdefault(adapter.modules, adapter.modules)
        adapters[name] = replace(adapter, modules=modules)
    return tuple(adapters.values())


def _name_and_source(entry: object) -> tuple[str, str]:
    name = source = None
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        try:
            entry = json.loads(entry)
        except ValueError as error:
            raise SetupError(f"lora_modules: {entry!r} is not valid JSON: {error}") from None
    if isinstance(entry, str):
        name, has_name, source = entry.partition("=")
        source = source if has_name else name
    elif isinstance(entry, dict) and entry.keys() <= {"name", "path", "base_model_name"}:
        name, source = entry.get("name"), entry.get("path")
    if not (name and source and isinstance(name, str) and isinstance(source, str)):
        raise SetupError(f"lora_modules: {entry!r} must be {_FORMS}")
    return name, source


def _read_adapter(name: str, source: str) -> AdapterSpec:
    files = ModelFiles(source, main_file=CONFIG)
    check_config(config := files.read_json(CONFIG))
    weights_digest = file_digest(weights := _weights_of(files))
    modules, num_unused = read_modules(config, weights)
    if num_unused:
        logger.warning(
            f"The adapter {name!r} has {num_unused} tensors for image or audio encoders. "
            "Only text is served, so they have no effect."
        )
    return AdapterSpec(
        name=name,
        digest=digest_of(weights_digest, [module.scale for module in modules]),
        source=str(files.folder) if files.is_local else source,
        revision=files.revision,
        weights_digest=weights_digest,
        modules=modules,
    )


def _weights_of(files: ModelFiles) -> Path:
    if path := files.find(WEIGHTS):
        return path
    raise SetupError(
        f"{files.model!r} has no {WEIGHTS}. An adapter_model.bin is a pickle, which is never "
        "loaded: save it again with safe_serialization=True"
    )

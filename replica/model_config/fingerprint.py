"""Digests of a model's files. They depend on the contents, and not on paths or file times."""

import hashlib
import os
import time
from collections import namedtuple
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import constants

from replica import hardware
from replica.errors import SetupError
from replica.model_config.architecture import Architecture
from replica.model_config.files import ModelFiles
from replica.model_config.kv_groups import KVGroups
from replica.settings import Settings

_CHUNK_BYTES = 1 << 26  # a file is hashed in chunks, so that threads can share it
_READ_BYTES = 1 << 20
_MIN_THREADS = 4  # on a network disk they mostly wait
# File times are coarse, so a file that is newer than this might change again and keep its times.
_SETTLED_NS = 2 * 10**9
# KV stores are filed under fingerprints that cover these names, in this order.
_StoredArchitecture = namedtuple(  # type: ignore[name-match]
    "Architecture",
    "vocab_size hidden_size mlp_size query_heads kv_heads head_size windows max_positions "
    "max_positions_reason transformers_backend narrow_inputs norm_eps tied_embeddings qkv_bias "
    "output_bias mlp_bias head_norms rope_theta rope_frequencies rope_scale awq_group",
)


def digest_of(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def implementation_of(architecture: Architecture, groups: KVGroups) -> object:
    """What config.json leaves to us or to transformers: defaults, the KV groups, and on the
    transformers backend, its code. A new part counts only where a model has it."""
    quantization, awq_group = architecture.quantization, 0
    if quantization and quantization.method == "awq":
        awq_group, quantization = quantization.group_size, None
    values = vars(architecture) | {
        "max_positions_reason": "",
        "rope_theta": architecture.rope.theta,
        "rope_frequencies": (),
        "rope_scale": 1.0,
        "awq_group": awq_group,
    }
    stored = _StoredArchitecture(*map(values.get, _StoredArchitecture._fields))
    code = version("transformers") if architecture.transformers_backend else ""
    newer = architecture.local_attention, architecture.experts, architecture.options, groups[1:]
    # GPTQ's schemes may come from another file than config.json.
    schemes = quantization and quantization.schemes
    return stored, code, *filter(None, (*newer, schemes, architecture.linear_attention))


def tokenizer_digest(files: ModelFiles) -> str:
    return digest_of(*_file_digests(files.tokenizer(), files.folder))


def checkpoint_digest(files: ModelFiles, settings: Settings, runs_own_code: bool) -> str:
    """A digest of the config, the weights, and the model's own code if that runs."""
    paths, commit = [files.folder / "config.json"], ""
    if not files.is_local:
        commit = f"{files.model} {files.revision}"  # stands for the weights, which come later
    elif settings.load_format != "dummy":
        paths += _local_weights(files)
    code = [file_digest(path) for path in files.code()] if runs_own_code else []
    return digest_of(commit, _file_digests(paths, files.folder), code)


def _local_weights(files: ModelFiles) -> list[Path]:
    """Those that we would load, and those that transformers would load instead or on top."""
    names = ["model.safetensors", "model.safetensors.index.json"]
    names += ["adapter_config.json", "adapter_model.safetensors"]
    if isinstance(named := files.read_json("config.json").get("transformers_weights"), str):
        names.append(named)
    paths = {path for name in names if (path := files.find(name))}
    try:
        return sorted(paths.union(files.weights()))
    except SetupError:  # a head node may lack them. A worker that does says so as it loads.
        return sorted(path for path in paths if path.suffix == ".safetensors")


def _file_digests(paths: Iterable[Path], folder: Path) -> list[tuple[str, str]]:
    return [(os.path.relpath(path, folder), file_digest(path)) for path in paths]


def file_digest(path: Path) -> str:
    """Hash a file. A large one's digest is kept on disk until the file changes.

    That is known by its inode's change time, which no program can set back, unlike the mtime.
    """
    try:
        is_settled = time.time_ns() - (stat := path.stat()).st_ctime_ns > _SETTLED_NS
        if stat.st_size <= _CHUNK_BYTES:
            return digest_of(_chunk_digest(path, 0))
        state = digest_of(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        record = Path(constants.HF_ASSETS_CACHE, "warmroute", digest_of(str(path.resolve())))
        with suppress(OSError, ValueError):
            saved_state, digest, _ = record.read_text().split("\n")  # fails if it is cut short
            if saved_state == state:
                return digest
        with ThreadPoolExecutor(max(_MIN_THREADS, hardware.usable_cores())) as threads:
            starts = range(0, stat.st_size, _CHUNK_BYTES)
            digest = digest_of(*threads.map(partial(_chunk_digest, path), starts))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    if is_settled:
        with suppress(OSError):  # the cache may be read-only
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(f"{state}\n{digest}\n")
    return digest


def contents_digest(data: bytes) -> str:
    """The `file_digest` of a file that holds these bytes."""
    view, starts = memoryview(data), range(0, len(data) or 1, _CHUNK_BYTES)
    return digest_of(*(hashlib.sha256(view[n : n + _CHUNK_BYTES]).hexdigest() for n in starts))


def _chunk_digest(path: Path, start: int) -> str:
    digest = hashlib.sha256()  # most processors have instructions for it
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_CHUNK_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.hexdigest()

"""Reads `prompt_embeds`: base64 of a tensor that `torch.save` wrote.

That is a zip of a pickle and raw values. The pickle is only read for the tensor's description, with
every name in it standing for a function here, so none of a request's bytes can run.
"""

import base64
import io
import pickle
import pickletools
import zipfile
from typing import Any, NamedTuple

import numpy as np

from replica.errors import RequestError

_TYPES = {
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "DoubleStorage": "<f8",
    "BFloat16Storage": "<u2",
}
_MAX_DESCRIPTION = 2048  # bytes
_OPERATIONS = {
    *("PROTO", "FRAME", "STOP", "MARK", "GLOBAL", "STACK_GLOBAL", "REDUCE", "BINPERSID"),
    *("BINPUT", "BINGET", "MEMOIZE", "BINUNICODE", "SHORT_BINUNICODE", "NEWTRUE", "NEWFALSE"),
    *("BININT", "BININT1", "BININT2", "LONG1", "EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2"),
    "TUPLE3",
}


class _Tensor(NamedTuple):
    storage: Any  # ("storage", its type, its file, its device, its length)
    offset: Any
    shape: Any
    strides: Any


class _Description(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _TYPES:
            return _TYPES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *fields: _Tensor(*fields[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: None
        raise _refusal(
            f"must be a dense tensor of floats, and this one needs {module:.40}.{name:.40}"
        )

    def persistent_load(self, pid: Any) -> Any:
        return pid


def read_embeds(text: str, hidden_size: int, max_tokens: int) -> bytes:
    """Return float32 [tokens, hidden_size]."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(text, validate=True)))
        files = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

        def read(name: str) -> bytes:
            if files[name].compress_type != zipfile.ZIP_STORED:
                raise _refusal("must not be compressed")
            return archive.read(files[name])

        tensor = _describe(read("data.pkl"))
        shape = _check_shape(tensor, hidden_size, max_tokens)
        if "byteorder" in files and read("byteorder") != b"little":
            raise _refusal("must be little-endian")
        kind, raw = np.dtype(tensor.storage[1]), read(f"data/{tensor.storage[2]}")
        if shape[0] * hidden_size * kind.itemsize > len(raw):
            raise _refusal("must have a value of its own for each element")
        # NumPy's own check of the bounds can overflow.
        spans = (
            (size - 1) * stride for size, stride in zip(shape, tensor.strides[-2:], strict=True)
        )
        if (tensor.offset + sum(spans) + 1) * kind.itemsize > len(raw):
            raise _refusal("must lie within its storage")
        strides = [stride * kind.itemsize for stride in tensor.strides[-2:]]
        values = np.ndarray(shape, kind, raw, tensor.offset * kind.itemsize, strides)
    except RequestError:
        raise
    except Exception:  # zipfile, pickle and NumPy each have many ways to say that it is malformed
        raise _refusal("must be base64 of a tensor that torch.save wrote") from None
    if kind.kind == "u":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise _refusal("must be finite")
    return values.tobytes()


def _describe(description: bytes) -> _Tensor:
    if len(description) <= _MAX_DESCRIPTION:
        operations = {operation.name for operation, _, _ in pickletools.genops(description)}
        if operations <= _OPERATIONS:
            tensor = _Description(io.BytesIO(description)).load()
            if isinstance(tensor, _Tensor) and _is_plain(tensor):
                return tensor
    raise _refusal("must hold one dense tensor, and nothing else")


def _is_plain(tensor: _Tensor) -> bool:
    numbers, (_, kind, file, *_) = (tensor.offset, *tensor.shape, *tensor.strides), tensor.storage
    whole = all(type(number) is int and number >= 0 for number in numbers)
    return whole and type(file) is str and type(kind) is str and kind in _TYPES.values()


def _check_shape(tensor: _Tensor, hidden_size: int, max_tokens: int) -> tuple[int, int]:
    shape = list(tensor.shape)
    if len(shape) < 2 or shape[:-2] not in ([], [1]) or shape[-1] != hidden_size or not shape[-2]:
        raise _refusal(f"must have the shape [tokens, {hidden_size}], and has {shape[:4]}")
    if shape[-2] > max_tokens:
        raise _refusal(f"may have {max_tokens} tokens at most, and has {shape[-2]}")
    return shape[-2], hidden_size


def _refusal(reason: str) -> RequestError:
    return RequestError(f"prompt_embeds {reason}.", "prompt_embeds")

"""Decodes `prompt_embeds`: base64 of a tensor that `torch.save` wrote.

That is a zip of a pickle and raw values. The pickle is read only for the tensor's metadata, with
every global in it replaced by a stub, so a request cannot run code.
"""

import base64
import io
import pickle
import pickletools
import zipfile
from typing import Any, NamedTuple

import numpy as np

from replica.errors import RequestError

_STORAGE_DTYPES = {
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "DoubleStorage": "<f8",
    "BFloat16Storage": "<u2",
}
_MAX_PICKLE_BYTES = 2048
_ALLOWED_OPCODES = {
    *("PROTO", "FRAME", "STOP", "MARK", "GLOBAL", "STACK_GLOBAL", "REDUCE", "BINPERSID"),
    *("BINPUT", "BINGET", "MEMOIZE", "BINUNICODE", "SHORT_BINUNICODE", "NEWTRUE", "NEWFALSE"),
    *("BININT", "BININT1", "BININT2", "LONG1", "EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2"),
    "TUPLE3",
}


class _TensorMetadata(NamedTuple):
    storage: Any  # ("storage", dtype, file, device, length)
    offset: Any
    shape: Any
    strides: Any


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles a tensor's metadata, and refuses any global that a dense tensor does not need."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *fields: _TensorMetadata(*fields[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: None
        raise _invalid(
            f"must be a dense tensor of floats, and this one needs {module:.40}.{name:.40}"
        )

    def persistent_load(self, pid: Any) -> Any:
        return pid


def read_embeds(text: str, hidden_size: int, max_tokens: int) -> bytes:
    """Return the bytes of a float32 [tokens, hidden_size] array."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(text, validate=True)))
        files = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

        def read(name: str) -> bytes:
            if files[name].compress_type != zipfile.ZIP_STORED:
                raise _invalid("must not be compressed")
            return archive.read(files[name])

        tensor = _read_metadata(read("data.pkl"))
        shape = _check_shape(tensor, hidden_size, max_tokens)
        if "byteorder" in files and read("byteorder") != b"little":
            raise _invalid("must be little-endian")
        _, type_code, file, *_ = tensor.storage
        dtype, raw = np.dtype(type_code), read(f"data/{file}")
        if shape[0] * hidden_size * dtype.itemsize > len(raw):
            raise _invalid("must have a value of its own for each element")
        # NumPy's own check of the bounds can overflow.
        spans = (
            (size - 1) * stride for size, stride in zip(shape, tensor.strides[-2:], strict=True)
        )
        if (tensor.offset + sum(spans) + 1) * dtype.itemsize > len(raw):
            raise _invalid("must lie within its storage")
        strides = [stride * dtype.itemsize for stride in tensor.strides[-2:]]
        values = np.ndarray(shape, dtype, raw, tensor.offset * dtype.itemsize, strides)
    except RequestError:
        raise
    except Exception:  # zipfile, pickle and NumPy each have many ways to say that it is malformed
        raise _invalid("must be base64 of a tensor that torch.save wrote") from None
    if dtype.kind == "u":  # bfloat16, which NumPy lacks
        values = (values.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise _invalid("must be finite")
    return values.tobytes()


def _read_metadata(pickled: bytes) -> _TensorMetadata:
    if len(pickled) <= _MAX_PICKLE_BYTES:
        opcodes = {opcode.name for opcode, _, _ in pickletools.genops(pickled)}
        if opcodes <= _ALLOWED_OPCODES:
            tensor = _MetadataUnpickler(io.BytesIO(pickled)).load()
            if isinstance(tensor, _TensorMetadata) and _is_well_formed(tensor):
                return tensor
    raise _invalid("must hold one dense tensor, and nothing else")


def _is_well_formed(tensor: _TensorMetadata) -> bool:
    """Whether the fields, which the sender controls, have the types of a real tensor's."""
    numbers = tensor.offset, *tensor.shape, *tensor.strides
    _, dtype, file, *_ = tensor.storage
    non_negative = all(type(number) is int and number >= 0 for number in numbers)
    return (
        non_negative
        and type(file) is str
        and type(dtype) is str
        and dtype in _STORAGE_DTYPES.values()
    )


def _check_shape(tensor: _TensorMetadata, hidden_size: int, max_tokens: int) -> tuple[int, int]:
    shape = list(tensor.shape)
    if len(shape) < 2 or shape[:-2] not in ([], [1]) or shape[-1] != hidden_size or not shape[-2]:
        raise _invalid(f"must have the shape [tokens, {hidden_size}], and has {shape[:4]}")
    if shape[-2] > max_tokens:
        raise _invalid(f"may have {max_tokens} tokens at most, and has {shape[-2]}")
    return shape[-2], hidden_size


def _invalid(reason: str) -> RequestError:
    return RequestError(f"prompt_embeds {reason}.", "prompt_embeds")

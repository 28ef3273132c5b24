"""Prompts given as embeddings."""

import base64
import io
import zipfile
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from replica.errors import RequestError
from replica.input_processor import make_request
from replica.prompt_embeds import read_embeds
from replica.protocol.requests import hash_request
from tests.support.engines import Harness, prompt_of, spec_of
from tests.unit.replica.test_determinism import flat

X = torch.randn(20, 48, generator=torch.Generator().manual_seed(0))


def saved(thing, **options):
    torch.save(thing, buffer := io.BytesIO(), **options)
    return base64.b64encode(buffer.getvalue()).decode()


def rezipped(edit=lambda name, data: data, compression=zipfile.ZIP_STORED):
    source = zipfile.ZipFile(io.BytesIO(base64.b64decode(saved(X))))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, edit(name, source.read(name)))
    return base64.b64encode(buffer.getvalue()).decode()


@pytest.mark.parametrize(
    "tensor",
    [
        X,
        X.half(),
        X.bfloat16(),
        X.double(),
        X[None],
        X[5:17:2],
        X.T.contiguous().T,
        torch.nn.Parameter(X),
    ],
    ids=[
        "float32",
        "float16",
        "bfloat16",
        "float64",
        "a batch",
        "a slice",
        "columns",
        "a parameter",
    ],
)
def test_it_reads_what_torch_saves(tensor):
    assert read_embeds(saved(tensor), 48, 20) == tensor.detach().float().numpy().tobytes()


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: "not base64!", "base64 of a tensor"),
        (lambda: saved(X)[:400], "base64 of a tensor"),
        (lambda: saved(X, _use_new_zipfile_serialization=False), "base64 of a tensor"),
        (lambda: saved(X.long()), "torch.LongStorage"),
        (lambda: saved(X.to_sparse()), "dense tensor"),
        (lambda: saved([X]), "one dense tensor"),
        (lambda: saved(X[0]), r"shape \[tokens, 48\], and has \[48\]"),
        (lambda: saved(X[:, :40]), "shape"),
        (lambda: saved(X[:0]), "shape"),
        (lambda: saved(X.view(2, 10, 48)), "shape"),
        (lambda: saved(X[:1].clone().expand(10**9, 48)), "99 tokens at most"),
        (lambda: saved(X[:1].clone().expand(50, 48)), "a value of its own"),
        (lambda: saved(X / 0), "finite"),
        (lambda: saved(X.double() * 1e300), "finite"),
        (lambda: rezipped(compression=zipfile.ZIP_DEFLATED), "compressed"),
        (
            lambda: rezipped(lambda _, data: data.replace(b"K0K\x01\x86", b"K\xffK\x01\x86")),
            "within its storage",
        ),
    ],
)
def test_anything_else_is_refused(make, said):
    with pytest.raises(RequestError, match=said):
        read_embeds(make(), 48, 99)


def test_no_code_runs(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(RequestError, match=r"needs .*open"):
        read_embeds(saved(Touch()), 48, 99)
    assert not (tmp_path / "ran").exists()


def test_embeddings_of_tokens_give_those_tokens_answer_and_are_reused_only_if_equal(tiny_model):
    table = load_file(tiny_model / "model.safetensors")["model.embed_tokens.weight"].float()
    harness, prompt = Harness(spec_of(tiny_model, max_num_batched_tokens=30)), prompt_of(70)

    def ask(given):
        name = harness.add(given, max_tokens=20, logprobs=1)
        harness.drain()
        return harness.cached(name), flat(harness.outputs[name, 0])

    (_, expected), changed = ask(prompt), table[prompt].clone()
    ask([0] * 70)
    assert ask(table[prompt].numpy().tobytes()) == (0, expected)
    assert ask(table[prompt].numpy().tobytes()) == (64, expected)
    changed[40, 47] = changed[40, 47].nextafter(torch.tensor(9.0))
    assert ask(changed.numpy().tobytes())[0] == 32


def test_a_block_that_mixes_embeddings_and_tokens_covers_both(tiny_model):
    spec = spec_of(tiny_model)
    request = make_request(spec, "", X.numpy().tobytes(), {})

    def second(request, tokens):
        whole = hash_request(request, tokens, b"root", 0, 16)
        assert hash_request(request, tokens[16:], whole[0], 16, 16) == whole[1:]
        return whole[1]

    other = replace(request, embeds=request.embeds[:-4] + bytes(4))
    longer = replace(request, prompt=[0] * 21, embeds=request.embeds + bytes(4 * 48))
    zeros, tokens = [0] * 48, [0] * 31 + [7] * 17
    variants = [(request, zeros), (request, tokens), (other, zeros), (longer, zeros)]
    assert len({second(*v) for v in [*variants, (replace(request, embeds=b""), zeros)]}) == 5


@pytest.mark.parametrize("stride", [9, 2**60])
def test_strides_that_leave_the_storage_are_refused(stride):
    """At 2**60, the offset of the last row wraps round to 0."""
    source = zipfile.ZipFile(io.BytesIO(base64.b64decode(saved(torch.zeros(5, 8)))))
    with zipfile.ZipFile(edited := io.BytesIO(), "w") as archive:
        for name in source.namelist():
            wide = b"\x8a\x09" + stride.to_bytes(9, "little") + b"K\x01\x86"
            archive.writestr(name, source.read(name).replace(b"K\x08K\x01\x86", wide))
    with pytest.raises(RequestError, match="within its storage"):
        read_embeds(base64.b64encode(edited.getvalue()).decode(), 8, 100)

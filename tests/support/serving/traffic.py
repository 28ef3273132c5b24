"""Clients that ask the same few things over and over, and note any answer that differs."""

import shutil
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product

from safetensors.torch import load_file, save_file

from tests.support.engines import prompt_of
from tests.support.models import VOCAB, edit_json

NAN_TOKEN = VOCAB - 1  # in some test models, its embedding is not a number
_LIST = {"type": "array", "items": {"type": "boolean"}, "minItems": 60, "maxItems": 60}
_FORMAT = {"type": "json_schema", "json_schema": {"schema": _LIST}}
_KINDS = [
    {"temperature": 0},
    {"temperature": 0, "frequency_penalty": 0.7, "presence_penalty": 0.3, "logprobs": 2},
    {"temperature": 1, "seed": 1, "n": 3, "top_p": 0.9, "extra_body": {"repetition_penalty": 1.2}},
    {"temperature": 1.5, "seed": 2, "n": 4, "stop": ["q", "ab"], "extra_body": {"min_tokens": 99}},
    {"temperature": 1, "seed": 3, "extra_body": {"response_format": _FORMAT, "ignore_eos": False}},
]
CASES = [
    kind | {"stream": stream, "prompt": [t % NAN_TOKEN for t in prompt_of(70, number)]}
    for number, (kind, stream) in enumerate(product(_KINDS, (True, False)))
]


def model_with_nan_token(tiny_model, folder):
    model = shutil.copytree(tiny_model, folder / "model")
    edit_json(model / "config.json", max_position_embeddings=65536)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][NAN_TOKEN] = float("nan")
    save_file(tensors, model / "model.safetensors")
    return model


def ask(client, case, max_tokens=400):
    """Return each choice's text, token ids, logprobs and finish reasons."""
    extra = {"ignore_eos": True, "return_token_ids": True} | case.get("extra_body", {})
    fixed = {"model": "tiny", "max_tokens": max_tokens, "logit_bias": {str(NAN_TOKEN): -100}}
    reply = client.completions.create(**case | fixed | {"extra_body": extra})
    choices = defaultdict(lambda: ([], [], [], []))
    for part in (p for chunk in (reply if case["stream"] else [reply]) for p in chunk.choices):
        text, tokens, logprobs, endings = choices[part.index]
        text += part.text
        tokens += part.token_ids
        logprobs += part.logprobs.token_logprobs if part.logprobs else []
        endings += [part.finish_reason] if part.finish_reason else []
    return dict(choices)


@contextmanager
def traffic(client, expected):
    """Keep every case under way. On leaving, assert that each answer was the expected one."""
    ending = threading.Event()

    def repeat(case, answer):
        while True:
            last = ending.is_set()
            assert ask(client, case) == answer
            if last:
                return

    with ThreadPoolExecutor(len(CASES)) as pool:
        clients = [pool.submit(repeat, *pair) for pair in zip(CASES, expected, strict=True)]
        try:
            yield
        finally:
            ending.set()
        for finished in clients:
            finished.result()

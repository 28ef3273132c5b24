"""Lists what programs can depend on, through public routes, commands and Python names only."""

import dataclasses
import inspect
import io
import json
import re
import runpy
import sys
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

# As of commit 18acb33. A release adds lines to it, and never removes one.
RELEASED = Path(__file__).with_name("released.txt").read_text().splitlines()

_TOOL = {"name": "add", "parameters": {"type": "object", "properties": {}}}
_CHAT = {"messages": [{"role": "user", "content": "the cat"}], "temperature": 0, "max_tokens": 3}
_CALL = _CHAT | {
    "tools": [{"type": "function", "function": _TOOL}],
    "tool_choice": {"type": "function", "function": {"name": "add"}},
    "max_tokens": 100,
}
_LOGPROBS = {"logprobs": True, "top_logprobs": 1, "return_token_ids": True, "ignore_eos": True}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_COMPLETION = {"prompt": [*range(5, 70)], "max_tokens": 3, "logprobs": 1, "ignore_eos": True}
_RESPONSE = {"input": "the cat", "max_output_tokens": 3, "ignore_eos": True, "temperature": 0}
_POSTS = [
    ("chat", "/v1/chat/completions", _CHAT | _LOGPROBS),
    ("chat stream", "/v1/chat/completions", _CHAT | _LOGPROBS | _STREAM),
    ("call", "/v1/chat/completions", _CALL),
    ("call stream", "/v1/chat/completions", _CALL | _STREAM),
    ("completion", "/v1/completions", _COMPLETION),
    ("completion stream", "/v1/completions", _COMPLETION | _STREAM),
    ("response", "/v1/responses", _RESPONSE),
    ("response stream", "/v1/responses", _RESPONSE | {"stream": True}),
    ("explain", "/v1/cache/explain", _COMPLETION),
    ("tokenize", "/tokenize", {"prompt": "the cat"}),
    ("detokenize", "/detokenize", {"tokens": [5]}),
    ("error", "/v1/completions", {"prompt": "a", "temperature": 9}),
]


def released(*kinds):
    lines = {line for line in RELEASED if line.split()[0] in kinds}
    assert {line.split()[0] for line in lines} == set(kinds)
    return lines


def http_surface(http):
    """Routes, request fields, reply fields, headers and metrics."""
    described = http.get("/openapi.json").json()
    schemas = described["components"]["schemas"]
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            yield f"route {method} {path}"
            for name in _request_fields(operation.get("requestBody"), schemas):
                yield f"field {path} {name}"
    replies = [(name, http.post(path, json=body)) for name, path, body in _POSTS]
    replies += [(path, http.get(path)) for path in ("/v1/models", "/health", "/fleet")]
    for name, reply in replies:
        yield f"reply {name}: status {reply.status_code}"
        yield from (f"header {name}: {h}" for h in reply.headers if h.startswith("x-"))
        events = re.findall(r"^data: (\{.*)", reply.text, re.M) or [reply.text]
        yield from (f"reply {name}: {key}" for event in events for key in _keys(json.loads(event)))
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples:
            labels = {**sample.labels} | ({"replica": "ID"} if "replica" in sample.labels else {})
            if labels.get("route", "/v1/completions") == "/v1/completions":
                pairs = (f"{label}={value}" for label, value in sorted(labels.items()))
                yield " ".join(["metric", family.type, sample.name, *pairs])


def command_surface():
    """The flags that `--help` lists, with their defaults. Each setting has a flag."""
    for command in "serve", "status":
        for flag, entry in _flags("serve_app", command):
            yield f"flag {command} {flag}"
            if default := re.search(r"Default: (\S+)\.$", entry):
                yield f"default {command} {flag} {default[1]}"
    for name in re.search(r"\{(.*?)\}", _help("benchmarks"))[1].split(","):
        yield f"benchmark {name}"
        yield from (f"benchmark {name} {flag}" for flag, _ in _flags("benchmarks", name))


def python_surface(model):
    import replica
    import router
    import serve_app

    llm = replica.LLM(model, kv_cache_tokens=1024)
    (completion,) = llm.generate("the cat", max_tokens=2, logprobs=1, progress=False)
    (called,) = llm.chat(
        _CALL["messages"], tools=_CALL["tools"], tool_choice=_CALL["tool_choice"], progress=False
    )
    choice = completion.choices[0]
    values = {
        "LLM": llm,
        "completion": completion,
        "choice": choice,
        "logprobs": choice.logprobs[0],
        "tool_call": called.choices[0].tool_calls[0],
        "piece": called.choices[0].pieces[0],
    }
    for name, value in values.items():
        public = {key for key in dir(value) if key[0] != "_"} - {"count", "index"}
        yield from (f"python {name}.{key}" for key in public)
        names = getattr(value, "_fields", ())  # callers may unpack a named tuple
        yield from [f"python {name} = ({', '.join(names)})"] if names else ()
    yield from (f"python completion field {f.name}" for f in dataclasses.fields(completion))
    for function in replica.LLM, llm.generate, llm.chat, serve_app.build_app:
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            where = place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "keyword"
            yield f"python {function.__name__}({parameter.name}) {where}"
    yield from (f"python PrefixRouter({base.__name__})" for base in router.PrefixRouter.__bases__)


def _request_fields(node, schemas, prefix=""):
    if isinstance(node, list):
        for item in node:
            yield from _request_fields(item, schemas, prefix)
    elif isinstance(node, dict):
        if "$ref" in node:
            node = schemas[node["$ref"].rpartition("/")[2]]
        for name, schema in node.get("properties", {}).items():
            yield prefix + name
            yield from _request_fields(schema, schemas, f"{prefix}{name}.")
        yield from _request_fields(
            [v for k, v in node.items() if k != "properties"], schemas, prefix
        )


def _keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, prefix)
    elif isinstance(value, dict) and not prefix.endswith("logprobs.top_logprobs."):
        for key, item in value.items():
            yield prefix + key
            yield from _keys(item, f"{prefix}{key}.")


def _help(module, *words):
    """As `python -m`, but in this process, which has torch imported already."""
    argv, output = patch.object(sys, "argv", [module, *words, "--help"]), io.StringIO()
    with argv, redirect_stdout(output), suppress(SystemExit), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # if a test has imported its __main__
        runpy.run_module(module, run_name="__main__")
    return output.getvalue()


def _flags(module, *words):
    for entry in re.split(r"\n  (?=-)", _help(module, *words))[1:]:
        names = entry.partition("\n")[0].partition("  ")[0]
        text = " ".join(entry.partition("\n\n")[0].split())
        yield from ((flag, text) for flag in re.findall(r"--[\w-]+", names))

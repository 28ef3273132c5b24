"""Requests with a grammar. The GPU's cases use them, so this imports no pydantic or jsonschema."""

from replica.input_processor import make_request
from replica.text.chat import ChatRenderer
from replica.text.tokenizer import Tokenizer
from tests.support.engines import Harness, prompt_of

REPEATING = {
    "type": "array",
    "items": {"enum": ["the cat", "the hat"]},
    "minItems": 12,
    "maxItems": 12,
}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def constrained(spec, schema, name="a", **options):
    grammar = ChatRenderer(spec, Tokenizer(spec.files())).grammar(as_format(schema))
    options = {"seed": 1, "temperature": 1, "max_tokens": 300} | options
    return make_request(spec, name, prompt_of(20), options, grammar)


def run(spec, *requests, drafting=False):
    harness = Harness(spec)
    harness.worker._fixed_cost = 1e4 * drafting
    for one in requests:
        harness.engine.add_request(one)
    harness.drain()
    return harness

"""JSON schemas of many kinds, and tools."""

from typing import Literal

from pydantic import BaseModel, Field


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool


class Owner(BaseModel, extra="forbid"):
    name: str = Field(max_length=8)
    pet: Cat | Dog = Field(discriminator="kind")


def record(**properties):
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def text(**more):
    return {"type": "string", **more}


SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = [
    record(name=text(maxLength=12), age=SMALL),
    record(colour={"enum": ["red", "grün", "青", 3, None]}),
    record(**{'a "quoted" key\n': {"const": "</s><|im_end|>\\"}}),
    record(when=text(format="date"), id=text(format="uuid")),
    record(code=text(pattern="^[A-Z]{2}-[0-9]{3}$")),
    record(ratio={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    record(even=SMALL | {"multipleOf": 2}, flag={"type": "boolean"}),
    record(inner=record(deeper=record(value={"type": ["null", "boolean"]}))),
    record(either={"anyOf": [SMALL, text(maxLength=3), {"type": "null"}]}),
    record(both={"allOf": [SMALL, {"minimum": 100}]}),
    record(a=SMALL, b=SMALL, c=SMALL) | {"required": ["b"]},
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    record(),
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [text(maxLength=2), SMALL], "items": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    text(minLength=2, maxLength=5),
    text(format="ipv4"),
    SMALL,
    Owner.model_json_schema(),
]


def tool(name, description, **properties):
    function = {"name": name, "description": description, "parameters": record(**properties)}
    return {"type": "function", "function": function}


WEATHER = tool("get_weather", "The weather in a city.", city={"enum": ["Paris", "Zürich"]})
ADD = tool("add", "Adds two numbers.", a=SMALL | {"minimum": 1}, b={"enum": [2, 30]})

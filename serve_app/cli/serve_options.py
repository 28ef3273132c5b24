"""The flags of `warmroute serve`, and how they combine with a `--config` file."""

import argparse
import os
import re
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError

from replica.errors import SetupError
from replica.settings import Settings
from serve_app.cli.serve_config import ServeConfig
from serve_app.config import (
    SETTING_NAMES,
    first_problem,
    parse_settings,
    refuse_unknown,
    settings_by_model,
)
from serve_app.http.auth import KEY_VARIABLE, METRICS_KEY_VARIABLE
from serve_app.yaml_file import read_yaml

# Lists the keys that have been moved from flags to the environment. They still override a file's.
KEYS_FROM_FLAGS = "_WARMROUTE_KEYS_FROM_FLAGS"
KEY_VARIABLES = {"api_key": KEY_VARIABLE, "metrics_key": METRICS_KEY_VARIABLE}

# vLLM's flags that ask for what is always done, each with whether it takes a value.
_ALWAYS_ON = {
    "enable_auto_tool_choice": False,
    "enable_chunked_prefill": False,
    "enable_prompt_embeds": False,
    "enable_prompt_tokens_details": False,
    "scheduling_policy": True,
    "tool_call_parser": True,
    "reasoning_parser": True,
    "enable_lora": False,
    "max_lora_rank": True,
    "max_cpu_loras": True,
}
_ALIASES = {
    "tensor_parallel_size": ["-tp", "--tp"],
    "quantization": ["-q"],
    "extra_models": ["--extra-model"],
}
_BOOLEANS = "true", "false", "t", "f", "yes", "no", "y", "n", "on", "off", "1", "0"  # pydantic's
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(=.*)?", re.S)


class Listener(BaseModel):
    """The options of the command that are not settings."""

    host: str = "127.0.0.1"
    port: int = 8000
    standalone: bool = False


@dataclass(frozen=True)
class ServeOptions:
    settings: Settings
    host: str
    port: int
    standalone: bool
    serve_config: ServeConfig | None  # to deploy as it stands, with the flags applied
    unneeded: list[str]  # the flags of `_ALWAYS_ON` that were given


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Values stay text here, and are checked as a file's are. A flag not given is left out."""

    def add(name: str, description: str, **how: Any) -> None:
        flags = [f"--{name.replace('_', '-')}", *_ALIASES.get(name, ())]
        parser.add_argument(*flags, default=argparse.SUPPRESS, help=description, **how)
        if "_" in name:
            parser.add_argument(
                f"--{name}", default=argparse.SUPPRESS, help=argparse.SUPPRESS, **how
            )

    add("host", "Default: 127.0.0.1.")
    add("port", "Default: 8000.", type=int)
    add("standalone", "Run one engine for each model, without Ray.", action="store_true")
    add("config", "A YAML file of these flags, or a Serve config. Flags win.", metavar="FILE")
    for setting in fields(Settings):
        name, description = setting.name, setting.metadata["description"]
        if setting.default is MISSING:
            parser.add_argument("model_argument", nargs="?", metavar="MODEL", help=description)
            add(name, "The same as MODEL.")
            continue
        if setting.default not in (None, ()):
            description += f" Default: {setting.default}."
        if name == "served_model_name":
            add(name, description, metavar="NAME", nargs="+", action="append")
        elif name == "lora_modules":
            add(name, description, metavar="NAME=PATH", nargs="+", action="append")
        elif name == "extra_models":
            add(name, f"{description} Repeat it for more.", metavar="MODEL|YAML", action="append")
        elif get_origin(setting.type) is Literal:
            add(name, description, metavar="|".join(get_args(setting.type)))
        elif get_origin(setting.type) is tuple:
            add(name, description, metavar="TEXT", action="append")
        elif setting.type is bool:
            add(name, description, metavar="true|false", nargs="?", const=True)
            add(f"no-{name.replace('_', '-')}", "", dest=name, action="store_false")
        else:
            add(name, description, metavar="VALUE")
    for name, takes_value in _ALWAYS_ON.items():
        add(name, argparse.SUPPRESS, action="store" if takes_value else "store_true")


def read_options(
    flags: dict[str, Any], unknown: list[str], parser: argparse.ArgumentParser
) -> ServeOptions:
    """`unknown` has the words that argparse could not place."""
    flags = dict(flags)
    names = [match[1].replace("-", "_") for word in unknown if (match := _FLAG.fullmatch(word))]
    known = [*SETTING_NAMES, *Listener.model_fields, *_ALWAYS_ON, "config"]
    refuse_unknown(dict.fromkeys(names), known)
    if unknown:
        has_key = not KEY_VARIABLES.keys().isdisjoint([*flags, *names])
        words = "one may be an API key" if has_key else " ".join(unknown)
        raise SetupError(f"unrecognized arguments: {words}")

    from_file, serve_config = _read_file(flags.pop("config")) if "config" in flags else ({}, None)
    _place_model(flags, file_has_model="model" in from_file)
    for name in os.environ.pop(KEYS_FROM_FLAGS, "").split():
        from_file.pop(name, None)
    given = from_file | flags
    if "model" not in given:
        parser.error("the following arguments are required: model")
    unneeded = [name for name in _ALWAYS_ON if name in given]
    for name in unneeded:
        if given.pop(name) is False:
            raise SetupError(f"{name} is always on, and cannot be turned off")
    try:
        listener = Listener(**{n: given.pop(n) for n in Listener.model_fields if n in given})
    except ValidationError as invalid:
        raise SetupError(first_problem(invalid)) from None

    settings = parse_settings(given)
    if listener.standalone:
        _check_standalone(settings, serve_config)
        serve_config = None
    elif serve_config:
        serve_config.update(given, listener.host, listener.port)
    return ServeOptions(settings, serve_config=serve_config, unneeded=unneeded, **dict(listener))


def _place_model(flags: dict[str, Any], file_has_model: bool) -> None:
    """Move the positional argument to `model`."""
    model = flags.pop("model_argument")
    # In `--enforce-eager MODEL`, argparse has taken the model for the flag's optional value.
    for setting in fields(Settings):
        value = flags.get(setting.name)
        takes_model = setting.type is bool and model is None and "model" not in flags
        if takes_model and isinstance(value, str) and value.lower() not in _BOOLEANS:
            model, flags[setting.name] = value, True
    # And in `--served-model-name NAME MODEL` or `--lora-modules a=x MODEL`, for a further value.
    for name in reversed([name for name in flags if name in ("served_model_name", "lora_modules")]):
        for values in flags[name]:
            is_adapter = name == "lora_modules" and (
                file_has_model or re.search("[={]", values[-1])
            )
            if values[1:] and not is_adapter and model is None and "model" not in flags:
                model = values.pop()
    for names in flags.get("served_model_name", []):  # of repeated flags the last wins
        flags["served_model_name"] = names if names[1:] else names[0]
    if "lora_modules" in flags:
        flags["lora_modules"] = [value for values in flags["lora_modules"] for value in values]
    if model is not None and flags.setdefault("model", model) != model:
        raise SetupError(f"the model is given twice, as {model!r} and as {flags['model']!r}")


def _read_file(path: str) -> tuple[dict[str, Any], ServeConfig | None]:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold settings, as lines of `name: value`")
    try:
        if ServeConfig.describes(content):
            config = ServeConfig(content)
            return config.args | {"host": config.host, "port": config.port}, config
        given = {str(name).replace("-", "_"): value for name, value in content.items()}
        refuse_unknown(given, [*SETTING_NAMES, *Listener.model_fields, *_ALWAYS_ON])
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
    return given, None


def _check_standalone(settings: Settings, config: ServeConfig | None) -> None:
    if config and config.serve_only_keys:
        raise SetupError(f"--standalone cannot apply the file's {config.serve_only_keys[0]}")
    for number, own in enumerate(settings_by_model(settings)):
        where = f" in extra_models, number {number}" if number else ""
        for name in "min_replicas", "max_replicas", "min_gateways", "max_gateways":
            if (count := getattr(own, name)) not in (None, 1):
                raise SetupError(
                    f"--standalone runs one replica and one gateway, but {name} is {count}{where}: "
                    "set it to 1, or leave --standalone out"
                )

"""The `warmroute` command."""

import argparse
import os
import sys
from dataclasses import MISSING, fields
from typing import Any, Literal, NoReturn, get_args, get_origin

from replica.errors import SetupError
from replica.settings import Settings
from serve_app.cli.status import fetch_fleet, table
from serve_app.config import parse_settings
from serve_app.http.auth import KEY_VARIABLE, find_key

_URL = "http://127.0.0.1:8000"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"warmroute: {message}\n")


def main() -> None:
    parser = _Parser(prog="warmroute", description="An LLM server that computes a prompt once.")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser("serve", help="Serve a model on this machine.", allow_abbrev=False)
    serve.add_argument("--host", default="127.0.0.1", help="Default: 127.0.0.1.")
    serve.add_argument("--port", type=int, default=8000, help="Default: 8000.")
    _add_settings(serve)
    status = commands.add_parser("status", help="Show a running fleet.")
    status.add_argument("--url", default=_URL, help=f"Default: {_URL}.")
    status.add_argument("--api-key", help=f"Default: {KEY_VARIABLE}.")

    known, unknown = parser.parse_known_args()
    args = vars(known)
    try:
        if args.pop("command") == "status":
            parser.parse_args()  # which refuses what is unknown
            print(table(fetch_fleet(known.url, find_key(known.api_key))))
        else:
            _serve(args, unknown)
    except SetupError as error:
        sys.exit(f"warmroute: {error}")
    except KeyboardInterrupt:
        pass


def _serve(args: dict[str, Any], unknown: list[str]) -> None:
    address = {name: args.pop(name) for name in ("host", "port")}
    # An unknown flag goes on as a setting, to be refused with a suggestion.
    flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    settings = parse_settings(args | {flag[2:].replace("-", "_"): None for flag in flags})
    if unknown:
        raise SetupError(f"unrecognized arguments: {' '.join(unknown)}")
    if key := args.pop("api_key", None):
        # Ray logs its driver's command line, and `ps` shows it. So start again without the key.
        model = args.pop("model")
        given = {n: v if isinstance(v, list) else [v] for n, v in (args | address).items()}
        flags = [f"--{name}={value}" for name, values in given.items() for value in values]
        command = [sys.executable, "-P", "-m", "serve_app", "serve", *flags, "--", model]
        os.execve(sys.executable, command, os.environ | {KEY_VARIABLE: key})
    from serve_app.cli.serve import serve_locally

    serve_locally(settings, **address)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """A flag for each setting. Values stay text here, and are checked as a config's are."""
    for setting in fields(Settings):
        name, description = setting.name, setting.metadata["description"]
        if setting.default is MISSING:
            parser.add_argument(name, help=description)
            continue
        if setting.default not in (None, ()):
            description += f" Default: {setting.default}."
        flag, unset = name.replace("_", "-"), argparse.SUPPRESS
        extra: dict[str, Any] = {"metavar": "VALUE"}
        if get_origin(setting.type) is Literal:
            extra = {"metavar": "|".join(get_args(setting.type))}
        elif get_origin(setting.type) is tuple:
            extra = {"metavar": "TEXT", "action": "append"}
        elif setting.type is bool:
            extra = {"metavar": "true|false", "nargs": "?", "const": True}
            parser.add_argument(f"--no-{flag}", dest=name, action="store_false", default=unset)
        parser.add_argument(f"--{flag}", default=unset, help=description, **extra)
        if flag != name:
            parser.add_argument(f"--{name}", default=unset, help=argparse.SUPPRESS, **extra)

"""The `warmroute` command."""

import argparse
import sys
from dataclasses import MISSING, fields
from typing import Any, Literal, NoReturn, get_args, get_origin

from replica.errors import SetupError
from replica.settings import Settings
from serve_app.config import parse_settings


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

    known, unknown = parser.parse_known_args()
    args = vars(known)
    del args["command"]
    host, port = args.pop("host"), args.pop("port")
    try:
        # An unknown flag goes on as a setting, to be refused with a suggestion.
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        settings = parse_settings(args | {flag[2:].replace("-", "_"): None for flag in flags})
        if unknown:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        from serve_app.local import serve_locally

        serve_locally(settings, host, port)
    except SetupError as error:
        sys.exit(f"warmroute: {error}")
    except KeyboardInterrupt:
        pass


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """A flag for each setting. Values stay text here, and are checked as a config's are."""
    for setting in fields(Settings):
        name, description = setting.name, setting.metadata["description"]
        if setting.default is MISSING:
            parser.add_argument(name, help=description)
            continue
        if setting.default is not None:
            description += f" Default: {setting.default}."
        flag, unset = name.replace("_", "-"), argparse.SUPPRESS
        extra: dict[str, Any] = {"metavar": "VALUE"}
        if get_origin(setting.type) is Literal:
            extra = {"metavar": "|".join(get_args(setting.type))}
        elif setting.type is bool:
            extra = {"metavar": "true|false", "nargs": "?", "const": True}
            parser.add_argument(f"--no-{flag}", dest=name, action="store_false", default=unset)
        parser.add_argument(f"--{flag}", default=unset, help=description, **extra)
        if flag != name:
            parser.add_argument(f"--{name}", default=unset, help=argparse.SUPPRESS, **extra)

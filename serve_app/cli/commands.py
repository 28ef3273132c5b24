"""Parses the command line, runs the command, and turns a failure into one line and an exit code."""

import argparse
import json
import os
import sys
from typing import NoReturn

from replica.errors import SetupError
from serve_app import version
from serve_app.cli.keys import print_new_key
from serve_app.cli.serve_options import KEY_VARIABLES, KEYS_FROM_FLAGS, add_flags, read_options
from serve_app.cli.status import fetch_adapters, fetch_fleet, table
from serve_app.http.auth import KEY_VARIABLE, find_key

_URL = "http://127.0.0.1:8000"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"warmroute: {message}\n")


def main() -> None:
    parser = _Parser(prog="warmroute", description="An LLM server that computes a prompt once.")
    parser.add_argument("-v", "--version", action="version", version=f"warmroute {version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    add_flags(
        commands.add_parser("serve", help="Serve a model on this machine.", allow_abbrev=False)
    )
    status = commands.add_parser("status", help="Show a running fleet.")
    status.add_argument("--url", default=_URL, help=f"Default: {_URL}.")
    status.add_argument("--api-key", help=f"Default: {KEY_VARIABLE}.")
    status.add_argument("--json", action="store_true", help="Print what /fleet gives.")
    _add_cache_commands(commands.add_parser("cache", help="Look into a KV store, or empty it."))
    keys = commands.add_parser("keys", help="Make a key for a tenant.")
    new = keys.add_subparsers(dest="action", required=True).add_parser(
        "new", help="Print a new key, and its entry for tenants_file."
    )
    new.add_argument("name", metavar="NAME", help="The tenant's name.")

    known, unknown = parser.parse_known_args()
    flags = vars(known)
    try:
        if (command := flags.pop("command")) == "cache":
            from serve_app.cli import cache  # and with it obstore, which only a store needs

            cache.run(parser.parse_args())
        elif command == "keys":
            print_new_key(parser.parse_args().name)
        elif command == "status":
            parser.parse_args()  # which refuses what is unknown
            fleet = fetch_fleet(known.url, key := find_key(known.api_key))
            if known.json:
                print(json.dumps(fleet, indent=2))
            else:
                print(table(fleet, fetch_adapters(known.url, key)))
        else:
            options = read_options(flags, unknown, parser)
            if secrets := {name: flags[name] for name in KEY_VARIABLES if flags.get(name)}:
                _restart_without_key_flags(secrets)
            from serve_app.cli import serve  # which the other commands need not wait for

            serve.run(options)
    except SetupError as error:
        sys.exit(f"warmroute: {error}")
    except KeyboardInterrupt:
        pass


def _add_cache_commands(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    stats = actions.add_parser("stats", help="Show what a store holds.")
    stats.add_argument("--json", action="store_true", help="Print one JSON object.")
    clear = actions.add_parser("clear", help="Delete warmroute's objects, of every model.")
    for action in stats, clear:
        named = action.add_mutually_exclusive_group()
        named.add_argument("store", nargs="?", metavar="STORE", help="A folder or an s3:// URL.")
        named.add_argument("--config", metavar="FILE", help="Take kv_store from serve's file.")


def _restart_without_key_flags(keys: dict[str, str]) -> NoReturn:
    """Ray logs its driver's command line, and `ps` shows it. So the environment gets the keys."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in keys:
        parser.add_argument(f"--{name.replace('_', '-')}", f"--{name}")
    command = [sys.executable, "-P", "-m", "serve_app", *parser.parse_known_args()[1]]
    moved = {KEY_VARIABLES[name]: key for name, key in keys.items()}
    os.execve(sys.executable, command, os.environ | moved | {KEYS_FROM_FLAGS: " ".join(keys)})

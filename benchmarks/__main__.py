"""Each benchmark is a module with `add_arguments` and `run`."""

import argparse

from benchmarks import engine, repeat

parser = argparse.ArgumentParser(prog="python -m benchmarks")
commands = parser.add_subparsers(required=True)
for module in engine, repeat:
    command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.__doc__)
    module.add_arguments(command)
    command.set_defaults(run=module.run)
arguments = parser.parse_args()
arguments.run(arguments)

"""The command line. Each benchmark is a module with `add_arguments` and `run`."""

import argparse
import importlib
import sys

# Each command's module and description. Only the chosen module is imported, because `gpu` must run
# where the others' libraries are missing.
BENCHMARKS = {
    "load": ("load.command", "Drives OpenAI-compatible servers with the same requests, in turns."),
    "simulate": (
        "simulate.command",
        "Replays a trace on a simulated fleet, under our routing and other routers'.",
    ),
    "calibrate": (
        "simulate.calibrate",
        "How far the simulator is from a real run on two CPU replicas.",
    ),
    "control": (
        "micro.control",
        "The time to rank replicas, to take in their reports, and to schedule a step.",
    ),
    "engine": (
        "micro.engine",
        "The engine's speed, beside transformers, OpenVINO GenAI or llama.cpp.",
    ),
    "repeat": (
        "load.repeat",
        "How much sooner a running server answers a long prompt the second time.",
    ),
    "store": (
        "micro.store",
        "The KV store: a long prompt after a restart, the cost of writing, the speed of reading.",
    ),
    "turn": (
        "load.turn",
        "What an agent's turn costs as its cached history grows, with no model's time in it.",
    ),
    "gpu": (
        "gpu.command",
        "Checks the GPU path against the reference, then measures it. Try --tiny without one.",
    ),
    "host": (
        "host.command",
        "The host's time for a step on the GPU path, with the device stubbed out.",
    ),
    "hardware": (
        "micro.hardware",
        "The engine's share of what this processor can read and multiply.",
    ),
    "quantization": (
        "micro.quantization",
        "What quantized weights and KV cost in perplexity, and give in room and speed.",
    ),
    "lora": (
        "micro.lora",
        "A batch of eight different LoRA adapters, as a share of the base model's speed.",
    ),
    "windows": (
        "micro.windows",
        "The tokens that fit in a KV cache when sliding windows free their blocks, and when not.",
    ),
    "accuracy": (
        "load.accuracy",
        "lm-eval's scores with the cache on, with it off, and on transformers.",
    ),
    "sampler": ("micro.sampler", "The batched sampler, beside a loop over the sequences."),
    "gateway": (
        "load.gateway",
        "One gateway's tokens/s and gaps between chunks, with a worker that computes nothing.",
    ),
    "growth": (
        "micro.growth",
        "How the engine's time and memory grow with the requests and with their length.",
    ),
    "drill": (
        "drill.command",
        "Mixed requests while replicas are killed and added, or beside other users' heavy ones.",
    ),
}


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(required=True)
    for name, (module_name, description) in BENCHMARKS.items():
        command = commands.add_parser(name, help=description, description=description)
        if argv[:1] == [name]:
            module = importlib.import_module(f"benchmarks.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


if __name__ == "__main__":
    arguments = parse(sys.argv[1:])
    arguments.run(arguments)

"""Checks that lm-eval scores the same with prefix caching on, with it off, and on transformers."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

from benchmarks.servers import serving, warmroute
from replica.model_config.files import ModelFiles

_COMMON = {"dataset_path": "json", "test_split": "test", "doc_to_text": "{{question}}"}
_TASKS: dict[str, dict[str, object]] = {
    "sums_chosen": {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{choices}}",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    "sums_written": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[right]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=30)
    parser.add_argument(
        "--lm-eval", default="lm_eval", help="Its command: pip install 'lm_eval[api,hf]'"
    )


def run(arguments: argparse.Namespace) -> None:
    model, files = arguments.model, ModelFiles(arguments.model)
    files.weights(), files.tokenizer()  # download them now, since lm-eval runs offline
    with tempfile.TemporaryDirectory() as scratch:
        _write_tasks(folder := Path(scratch), arguments.questions)

        def score(name: str, backend: str, model_args: str) -> dict[str, float]:
            flags = "--model", backend, "--model_args", model_args, "--tasks", ",".join(_TASKS)
            paths = "--include_path", scratch, "--output_path", str(folder / name)
            offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": scratch}
            command = [*shlex.split(arguments.lm_eval), *flags, *paths, "--device", "cpu"]
            process = subprocess.run(command, env=offline, capture_output=True, text=True)
            if process.returncode:
                sys.exit(process.stderr[-3000:])
            results_file = next((folder / name).rglob("results*.json"))
            results = json.loads(results_file.read_text())["results"]
            pairs = zip(_TASKS, ("acc,none", "exact_match,none"), strict=True)
            print(f"{name:14}", scores := {task: results[task][key] for task, key in pairs})
            return scores

        expected = score("transformers", "hf", f"pretrained={files.folder},dtype=float32")
        for name, caching in ("cache on", "true"), ("cache off", "false"):
            with serving(warmroute(model, f"--enable-prefix-caching={caching}")) as server:
                url = f"base_url={server.url}/v1/completions,num_concurrent=4"
                model_args = f"model={model},tokenizer={files.folder},{url}"
                if score(name, "local-completions", model_args) != expected:
                    sys.exit("The scores differ.")


def _write_tasks(folder: Path, questions: int) -> None:
    """Write lm-eval's task files and data: sums of two numbers, with the same 8-shot prefix."""
    rng, lines = Random(0), []
    pairs = [(rng.randrange(2, 30), rng.randrange(2, 30)) for _ in range(8 + questions)]
    for a, b in pairs[8:]:
        sums = rng.sample([a + b, a + b + 1, a + b - 2], 3)
        answers = {"choices": [*map(str, sums)], "right": sums.index(a + b)}
        lines.append(json.dumps({"question": f"{a} + {b} =", **answers}))
    (data := folder / "sums.jsonl").write_text("\n".join(lines))
    examples = "".join(f"{a} + {b} = {a + b}\n" for a, b in pairs[:8])
    source = {"description": examples, "dataset_kwargs": {"data_files": {"test": str(data)}}}
    for name, task in _TASKS.items():  # JSON is YAML
        (folder / f"{name}.yaml").write_text(
            json.dumps({"task": name, **_COMMON, **source, **task})
        )

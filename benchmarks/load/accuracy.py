"""lm-eval's scores for a small task: with the cache on, with it off, and on transformers."""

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
    files.weights(), files.tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        _write_tasks(folder := Path(scratch), arguments.questions)

        def score(name: str, kind: str, settings: str) -> dict[str, float]:
            flags = "--model", kind, "--model_args", settings, "--tasks", ",".join(_TASKS)
            where = (
                "--include_path",
                scratch,
                "--output_path",
                str(folder / name),
                "--device",
                "cpu",
            )
            offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": scratch}
            command = [*shlex.split(arguments.lm_eval), *flags, *where]
            ended = subprocess.run(command, env=offline, capture_output=True, text=True)
            if ended.returncode:
                sys.exit(ended.stderr[-3000:])
            results = json.loads(next((folder / name).rglob("results*.json")).read_text())[
                "results"
            ]
            pairs = zip(_TASKS, ("acc,none", "exact_match,none"), strict=True)
            print(f"{name:14}", scores := {task: results[task][key] for task, key in pairs})
            return scores

        expected = score("transformers", "hf", f"pretrained={files.folder},dtype=float32")
        for name, caching in ("cache on", "true"), ("cache off", "false"):
            with serving(warmroute(model, f"--enable-prefix-caching={caching}")) as server:
                url = f"base_url={server.url}/v1/completions,num_concurrent=4"
                settings = f"model={model},tokenizer={files.folder},{url}"
                if score(name, "local-completions", settings) != expected:
                    sys.exit("The scores differ.")


def _write_tasks(folder: Path, questions: int) -> None:
    """Sums of two numbers, after the same eight examples."""
    chance, lines = Random(0), []
    pairs = [(chance.randrange(2, 30), chance.randrange(2, 30)) for _ in range(8 + questions)]
    for a, b in pairs[8:]:
        totals = chance.sample([a + b, a + b + 1, a + b - 2], 3)
        answers = {"choices": [*map(str, totals)], "right": totals.index(a + b)}
        lines.append(json.dumps({"question": f"{a} + {b} =", **answers}))
    (data := folder / "sums.jsonl").write_text("\n".join(lines))
    examples = "".join(f"{a} + {b} = {a + b}\n" for a, b in pairs[:8])
    source = {"description": examples, "dataset_kwargs": {"data_files": {"test": str(data)}}}
    for name, task in _TASKS.items():  # JSON is YAML
        (folder / f"{name}.yaml").write_text(
            json.dumps({"task": name, **_COMMON, **source, **task})
        )

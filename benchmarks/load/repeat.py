"""A running server's time to first token on a long prompt, uncached and then cached."""

import argparse
import json
import random
import statistics
import time
import urllib.request
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=5)


def run(arguments: argparse.Namespace) -> None:
    url = arguments.url.rstrip("/").removesuffix("/v1")
    model = _call(f"{url}/v1/models")["data"][0]["id"]
    words = ["time", "year", "way", "day", "thing", "world", "life", "hand", "part", "place"]
    print(f"{'prompt tokens':>13}{'reused':>8}{'first, ms':>11}{'again, ms':>11}{'ratio':>7}")
    ratios = []
    for _ in range(arguments.repeats):
        prompt = " ".join(random.choices(words, k=arguments.tokens))  # a token for each word
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        times = []
        for _ in range(2):
            started = time.perf_counter()
            usage = _call(f"{url}/v1/completions", body)["usage"]
            times.append(1000 * (time.perf_counter() - started))
        ratios.append(times[0] / times[1])
        counts = f"{usage['prompt_tokens']:13}{usage['prompt_tokens_details']['cached_tokens']:8}"
        print(f"{counts}{times[0]:11.0f}{times[1]:11.1f}{ratios[-1]:7.0f}")
    print(f"median ratio {statistics.median(ratios):.0f}")


def _call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)

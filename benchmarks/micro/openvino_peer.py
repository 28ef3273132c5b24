"""Runs OpenVINO GenAI for `peers.openvino`. It imports nothing of ours, having its own Python.

Its arguments are the exported model's folder and the threads. Each line of input is the JSON
[prompts, tokens], and each line of output the lengths of the answers.
"""

import json
import sys

import numpy as np
import openvino
import openvino_genai as genai


def main(folder: str, threads: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.cache_size = True, 2  # GB
    scheduler.max_num_batched_tokens = 512
    options = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", options)
    for line in sys.stdin:
        prompts, tokens = json.loads(line)
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        ids = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        results = pipeline.generate(ids, [config] * len(ids))
        print(json.dumps([len(result.m_generation_ids[0]) for result in results]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

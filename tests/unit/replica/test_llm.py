"""Offline generation, as a user would call it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from replica import LLM
from replica.errors import RequestError
from replica.model_config.files import ModelFiles
from tests.support.models import REAL_MODEL, edit_json, reference_logits


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, device="cpu", cpu_compute_dtype="float32", kv_cache_dtype="float32")


def tokens_of(completions):
    return completions[0].choices[0].token_ids


def test_the_real_model_chats_as_it_does_in_transformers():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (ours,) = LLM(REAL_MODEL, device="cpu").chat(messages, temperature=0, max_tokens=30)
    folder = ModelFiles(REAL_MODEL).folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model.generate(**inputs, max_new_tokens=30)[0, len(ours.prompt_token_ids) :]
    assert ours.text == tokenizer.decode(theirs, skip_special_tokens=True)
    assert ours.choices[0].finish_reason == "stop"


def test_answers_come_in_order_with_a_progress_bar(llm, capsys):
    prompts, options = ["the cat " * 20, [5, 6, 7], "a"], {"max_tokens": 5, "temperature": 0}
    together = llm.generate(prompts, **options)
    assert "3/3" in capsys.readouterr().err
    alone = [llm.generate(prompt, progress=False, **options)[0] for prompt in prompts]
    assert capsys.readouterr().err == ""
    assert [c.choices for c in together] == [c.choices for c in alone]
    assert together[0].cached_tokens == 0 < alone[0].cached_tokens


def test_prompt_logprobs_match_transformers_cold_and_cached(llm, tiny_model):
    prompt = list(range(5, 205))
    expected = reference_logits(tiny_model, prompt).log_softmax(-1)[range(199), prompt[1:]]
    for _ in range(2):
        (scored,) = llm.generate(prompt, max_tokens=0, prompt_logprobs=0)
        assert [e.logprob for e in scored.prompt_logprobs] == pytest.approx(expected, abs=1e-3)


def test_a_bad_prompt_in_a_batch_leaves_the_engine_usable(tiny_model):
    llm = LLM(tiny_model, kv_cache_tokens=64)
    with pytest.raises(RequestError, match="kv_cache_tokens"):
        llm.generate([[5], [5] * 100], max_tokens=2)
    assert len(tokens_of(llm.generate([5], max_tokens=2, ignore_eos=True))) == 2


def test_generation_config_gives_end_tokens_and_defaults(llm, tiny_model, tmp_path):
    greedy = tokens_of(llm.generate([5], temperature=0, max_tokens=12, ignore_eos=True))
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[100, 200], temperature=1e-4)
    custom = LLM(folder, device="cpu", kv_cache_dtype="float32")
    assert tokens_of(custom.generate([5], max_tokens=12, ignore_eos=True)) == greedy
    assert tokens_of(custom.generate([5], max_tokens=12, temperature=2, seed=1)) != greedy
    for end in 100, 200:
        (choice,) = custom.generate([5], logit_bias={end: 100}, max_tokens=9)[0].choices
        assert (choice.token_ids, choice.text, choice.finish_reason) == ([end], "", "stop")
    late = custom.generate([5], logit_bias={100: 100}, min_tokens=3)
    assert len(tokens_of(late)) == 4


def test_it_runs_from_a_bare_checkout_without_the_serving_stack(tiny_model):
    script = (
        "import sys; sys.modules.update(ray=None, pydantic=None, starlette=None, psutil=None)\n"
        "import benchmarks; from replica import LLM\n"
        "print(len(LLM(sys.argv[1]).generate([5], max_tokens=3)[0].prompt_token_ids))"
    )
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", script, tiny_model], cwd=root) == b"1\n"

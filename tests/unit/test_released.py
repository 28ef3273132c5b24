"""What has been released keeps working. These tests use no internal name."""

from replica import LLM
from tests.support.serving.surface import command_surface, python_surface, released


def test_flags_settings_and_their_defaults():
    assert released("flag", "default", "benchmark") - {*command_surface()} == set()


def test_python_names(tiny_model):
    assert released("python") - {*python_surface(tiny_model)} == set()


def test_llm_takes_every_released_option(tiny_model):
    llm = LLM(tiny_model, kv_cache_tokens=1024)
    options = {
        **{"n": 2, "max_tokens": 3, "min_tokens": 3, "stop": "never", "stop_token_ids": [1]},
        **{"ignore_eos": True, "seed": -1, "temperature": 0.5, "top_k": -1, "top_p": 0.9},
        **{"min_p": 0.01, "presence_penalty": 0.1, "frequency_penalty": 0.1, "logprobs": 2},
        **{"repetition_penalty": 1.1, "logit_bias": {7: 100}, "prompt_logprobs": 1},
        **{"cache_salt": "a", "use_beam_search": False, "length_penalty": 1},
    }
    (completion,) = llm.generate([5, 6, 8], progress=False, **options)
    assert [choice.token_ids for choice in completion.choices] == [[7, 7, 7]] * 2
    assert len(completion.prompt_logprobs) == 2
    unset = dict.fromkeys(options) | {"max_tokens": 1, "response_format": None}
    assert len(llm.generate([5], progress=False, **unset)[0].choices[0].token_ids) == 1

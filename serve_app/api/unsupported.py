"""Request fields that would change the answer, and that warmroute does not implement.

Ignoring one would give a wrong answer that looks right. Any other unknown field is accepted.
"""

from collections.abc import Mapping
from typing import Any

from replica.errors import RequestError

# Each field, with the values beside null that leave the answer as it is.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    # OpenAI's. A body that declares a field does implement it.
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "verbosity": ("medium",),
    "suffix": ("",),
    "previous_response_id": (),
    "conversation": (),
    "background": (False,),
    "context_management": ([],),
    # vLLM's
    "early_stopping": (False,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "documents": ([],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    # llama.cpp's and SGLang's
    "grammar": ("",),
    "json_schema": (),
    "regex": (),
    "ebnf": (),
    "typical_p": (1,),
    "repeat_penalty": (1,),
    "mirostat": (0,),
}
_HINTS = {
    "chat_template": " It is one of the server's settings.",
    **dict.fromkeys(
        ("previous_response_id", "conversation"), " Send the whole conversation as input."
    ),
    **dict.fromkeys(("guided_json", "structured_outputs", "json_schema"), " Use response_format."),
    **dict.fromkeys(("functions", "function_call"), " Use tools."),
}


def refuse_unsupported(extra: Mapping[str, Any]) -> None:
    for name, harmless in _HARMLESS.items():
        if extra.get(name) is not None and extra[name] not in harmless:
            raise RequestError(
                f"{name} is not supported by this server.{_HINTS.get(name, '')}", name
            )

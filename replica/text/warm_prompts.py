"""Tokenizes `warm_prompts`: the prefix that every chat with such a system prompt begins with."""

from dataclasses import replace
from itertools import takewhile

from replica.errors import RequestError, SetupError
from replica.model_config.spec import ModelSpec
from replica.text.messages import Chat


def with_warm_prompts(spec: ModelSpec) -> ModelSpec:
    if spec.warm_prompts or not spec.settings.warm_prompts:
        return spec
    from replica.text.template.chat_template import ChatTemplate  # late: these load transformers
    from replica.text.tokenizer import Tokenizer

    template, prompts = ChatTemplate(Tokenizer(spec.files()), spec.settings.chat_template), []
    for number, text in enumerate(spec.settings.warm_prompts, 1):
        system = {"role": "system", "content": text}
        try:
            chats = [
                template.encode(Chat(messages=[system, {"role": "user", "content": question}]))
                for question in ("a", "0")
            ]
        except RequestError as error:
            raise SetupError(f"warm_prompts, number {number}: {error}") from error
        # Two chats that differ only in the question share exactly the prefix that is wanted.
        common = takewhile(lambda pair: pair[0] == pair[1], zip(*chats, strict=False))
        prompts.append(tuple(token for token, _ in common))
        if len(prompts[-1]) >= spec.max_length:
            raise SetupError(
                f"warm_prompts, number {number}: it has {len(prompts[-1])} tokens, "
                f"but max_model_len is {spec.max_length}"
            )
    return replace(spec, warm_prompts=tuple(prompts))

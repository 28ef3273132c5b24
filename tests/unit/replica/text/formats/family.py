"""A template with its family's tokenizer, and what a model of that family would go through."""

import json
import random
from functools import cached_property

from replica.model_config.spec import resolve
from replica.protocol.outputs import EngineOutput
from replica.settings import Settings
from replica.structured_output.compiler import VocabularySource, new_matcher
from replica.structured_output.draft import Vocabulary
from replica.structured_output.normalize import Enforcement
from replica.text.chat import ChatRenderer
from replica.text.messages import Chat
from replica.text.output_processor import OutputProcessor
from replica.text.tokenizer import Tokenizer
from tests.support.templates import save_family

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
ASK = [{"role": "user", "content": "Go on."}]
# The layouts of two families that TRL lacks.
OWN_TEMPLATES = {
    "seed_oss": (
        "{% for t in tools or [] %}<seed:bos>system\n{{ t.function.description }}"
        "{{ t.function.name }}{{ t.function.parameters.properties.keys() | list }}<seed:eos>"
        "{% endfor %}{% for m in messages %}<seed:bos>{{ m.role }}\n{% if m.reasoning_content %}"
        "<seed:think>{{ m.reasoning_content }}</seed:think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '\n' if not loop.first }}<seed:tool_call>\n"
        "<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}"
        "<parameter={{ key }}>{{ value }}</parameter>\n{% endfor %}</function>\n</seed:tool_call>"
        "{% endfor %}<seed:eos>{% endfor %}"
        "{% if add_generation_prompt %}<seed:bos>assistant\n{% endif %}"
    ),
    "granite": (
        "{% if tools %}<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}<|end_of_text|>"
        "Begin calls with <|tool_call|>.{% endif %}{% for m in messages %}<|start_of_role|>"
        "{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
    ),
}
# A template for each way of writing calls.
ONE_OF_EACH = [
    *("qwen3_coder", "qwen3_8", "seed_oss", "glm4moe", "glm5", "laguna", "deepseekv4_1_flash"),
    *("gemma4_v10", "olmo3_instruct", "lfm2_2_5_v4", "deepseekv3_v4", "deepseekv3_v6", "gptoss"),
    *("granite", "phi4_mini", "mistral_large_4", "muse_spark"),
]


def function(name, parameters, **more):
    described = {"name": name, "description": f"About {name}.", "parameters": parameters}
    return {"type": "function", "function": described | more}


def turn(calls, **more):
    listed = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **more}


def results(message, text="Result"):
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": f"{text}{n}."}
        for n, call in enumerate(message["tool_calls"])
    ]


def calls_of(choice):
    return [(name, json.loads(arguments)) for name, arguments in choice.tool_calls]


class Family:
    def __init__(self, folder, name):
        save_family(folder, name, OWN_TEMPLATES.get(name))
        self.spec = resolve(Settings(model=str(folder), device="cpu"))
        self.tokenizer = Tokenizer(self.spec.files())
        self.renderer = ChatRenderer(self.spec, self.tokenizer)
        self.template, self.formats = self.renderer.template, self.renderer.template.formats
        # These grammars are harmless, and a process for each family would take a second to start.
        self.renderer.compiler.check = lambda d: d.finish(self._vocabulary, Enforcement.LENIENT)

    @cached_property
    def _vocabulary(self):
        source = VocabularySource.of(self.spec)
        return Vocabulary(source.load(), self.tokenizer.added, source.size)

    def render(self, messages=ASK, **fields):
        return self.renderer.render(Chat(messages=messages, **fields))

    def text(self, messages=ASK, **fields):
        return self.tokenizer.decode(self.template.encode(Chat(messages=messages, **fields)))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def answer(self, rendered, output):
        """The choice that the gateway makes of this text, or these tokens, and an end token."""
        request = rendered.to_request(self.spec, "a", {}, self.tokenizer.end_token)
        tokens = self.encode(output) if isinstance(output, str) else output
        processor = OutputProcessor(
            request, self.tokenizer, opens_text=True, parser_config=rendered.parser_config
        )
        processor.add(EngineOutput("a", 0, [*tokens, self.tokenizer.end_token], (), (), 0, "stop"))
        return processor.choices[0]

    def written(self, message, tools, **fields):
        """What follows the generation prompt if the template writes this turn, to its end token."""
        prompt = self.text(tools=tools, **fields)
        whole = self.text([*ASK, message], tools=tools, add_generation_prompt=False, **fields)
        if whole.startswith(prompt):
            text = whole.removeprefix(prompt)
        else:  # the template drops the reasoning section that the prompt began
            config = self.render(tools=tools, **fields).parser_config
            text = whole[whole.index(config.tool_format.bot_token, whole.index("Go on.")) :]
            text = config.reasoning_format.end * (config.reasoning == "started") + text
        tokens = self.encode(text)
        ends = {*self.spec.end_tokens, *self.render().stop_tokens}
        return self.tokenizer.decode(
            tokens[: next((n for n, token in enumerate(tokens) if token in ends), None)]
        )

    def allows(self, rendered, text):
        matcher = new_matcher(self._vocabulary.tokenizer, rendered.grammar)
        return all(map(matcher.consume_token, self.encode(text))) and matcher.is_accepting()

    def walks(self, rendered, count):
        """Random outputs that the grammar allows. Those that run long are left out."""
        first = new_matcher(self._vocabulary.tokenizer, rendered.grammar)
        pieces = "</parameter>", "</arg_value>", "</｜DSML｜ parameter>", "null", "True", "12", "\n"
        pieces += (
            "[1]",
            '"',
            "'",
            "\\",
            "}",
            "]",
            ")",
            " ",
            ", ",
            "\n</parameter>",
            *self.formats.tag_ids,
        )
        phrases, rng = [self.encode(piece) for piece in pieces], random.Random(0)
        for _ in range(count):
            matcher, tokens, wanted = first.deep_copy(), [], []
            while len(tokens) < 1500:
                bias = matcher.compute_logit_bias()
                assert not matcher.is_error(), (matcher.get_error(), self.tokenizer.decode(tokens))
                allowed = [t for t, b in enumerate(bias) if b and t not in self.spec.end_tokens]
                if matcher.is_accepting() and (not allowed or rng.random() < 0.7):
                    yield tokens
                    break
                if not (wanted and bias[wanted[0]]):
                    fitting = [phrase for phrase in phrases if bias[phrase[0]]]
                    wanted = rng.choice(fitting) if fitting and rng.random() < 0.5 else []
                token, *wanted = wanted or [rng.choice(allowed)]
                tokens.append(token)
                matcher.consume_token(token)

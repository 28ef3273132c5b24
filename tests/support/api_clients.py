"""Conversations in each API, kept as a JavaScript agent keeps them: parsed, and written again."""

import json


def _javascript(value):
    """As after JSON.parse, which knows no difference between 1.0 and 1."""

    def number(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.loads(value if isinstance(value, str) else json.dumps(value), parse_float=number)


def _stringify(arguments):
    return json.dumps(_javascript(arguments), separators=(",", ":"), ensure_ascii=False)


class ChatClient:
    path = "/v1/chat/completions"

    def __init__(self, system, functions, effort):
        self.items = [{"role": "system", "content": system}]
        self.body = {"tools": [{"type": "function", "function": f} for f in functions]}
        self.body |= {"messages": self.items, "reasoning_effort": effort}

    def ask(self, text):
        self.items.append({"role": "user", "content": text})

    def take(self, reply, result):
        """Add a reply to the conversation, with `result` for each call. Return their number."""
        self.items.append(message := reply["choices"][0]["message"])
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = _stringify(call["function"]["arguments"])
            self.items.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return len(message.get("tool_calls", ()))


class ResponsesClient(ChatClient):
    path = "/v1/responses"

    def __init__(self, system, functions, effort):
        self.items = [{"role": "developer", "content": system}]
        self.body = {"tools": [{"type": "function", **f} for f in functions]}
        self.body |= {"input": self.items, "reasoning": {"effort": effort}}

    def take(self, reply, result):
        self.items += reply["output"]
        calls = [item for item in reply["output"] if item["type"] == "function_call"]
        for call in calls:
            call["arguments"] = _stringify(call["arguments"])
            output = {"type": "function_call_output", "call_id": call["call_id"], "output": result}
            self.items.append(output)
        return len(calls)


class MessagesClient(ChatClient):
    path = "/v1/messages"

    def __init__(self, system, functions, effort):
        self.items = []
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ]
        self.body = {"system": system, "tools": tools, "messages": self.items, "max_tokens": 32000}
        self.body["thinking"] = {"type": "adaptive", "display": "omitted"}
        self.body["output_config"] = {"effort": effort}

    def take(self, reply, result):
        self.items.append({"role": "assistant", "content": _javascript(reply["content"])})
        ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        if ids:
            self.ask([{"type": "tool_result", "tool_use_id": i, "content": result} for i in ids])
        return len(ids)


CLIENTS = ChatClient, ResponsesClient, MessagesClient

"""`tool_choice`, from this API's form to the chat's."""

from collections import defaultdict
from typing import Any

from replica.errors import RequestError
from serve_app.api.responses.tools import HOSTED
from serve_app.api.responses.toolset import SEARCH, Address, Toolset


def chat_choice(choice: Any, tools: Toolset) -> Any:
    if not isinstance(choice, dict):
        if choice == "required" and tools.has_hosted and not tools.names:
            raise _forces_hosted()
        return choice
    if choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
        mode, references = choice.get("mode"), choice["tools"]
    else:
        mode, references = "required", [choice]
    allowed = [{"function": {"name": name}} for name in _referred_to(references, tools)]
    if mode == "required" and references and not allowed:
        raise _forces_hosted()
    if references == [choice] and choice.get("type") != "namespace":
        return allowed[0]
    return {"allowed_tools": {"mode": mode, "tools": allowed}}


def _referred_to(references: list[Any], tools: Toolset) -> list[str]:
    """The names of the tools that these mean, but for hosted ones."""
    members, by_short_name = defaultdict(list), defaultdict(list)
    for address, name in tools.names.items():
        members[address.namespace].append(name)
        by_short_name[address.name].append(name)
    names: list[str] = []
    for reference in references:
        fields = reference if isinstance(reference, dict) else {}
        kind, name, namespace = (
            value if isinstance(value := fields.get(key), str) else ""
            for key in ("type", "name", "namespace")
        )
        address = SEARCH if kind == "tool_search" else Address(name, namespace or None)
        if kind == "namespace" and name and name in members:
            names += members[name]
            members[name] = []  # a repeat adds nothing
        elif kind in HOSTED or (address == SEARCH and address not in tools.names):
            continue
        elif address in tools.names:
            names.append(tools.names[address])
        elif not namespace and len(by_short_name[name]) == 1:
            names += by_short_name[name]
        else:
            fault = "is in several namespaces" if by_short_name[name][1:] else "is not in tools"
            reason = f"tool_choice names {name or kind!r:.130}, which {fault}."
            raise RequestError(reason, "tool_choice")
    return names


def _forces_hosted() -> RequestError:
    reason = "tool_choice forces a hosted tool, such as web_search, and this server runs none."
    return RequestError(reason, "tool_choice")

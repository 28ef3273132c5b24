"""The model list in Codex's own form, from which it learns the context window."""

from typing import Any

# Codex refuses an entry without instructions, and uses an entry's in place of its own.
_INSTRUCTIONS = """\
You are a coding agent. You work in the user's project through the tools that you are given.

- Carry the task through before you answer. Ask only when a wrong guess would be costly.
- Read the relevant code before you change it. Never guess what a file holds or a command prints.
- Obey each AGENTS.md for the files in and below its folder. The user's own words come first.
- Edit files with the apply_patch tool. Keep changes small, and in the style of the project.
- Check your work with the project's tests or build, where it has them.
- Leave alone changes that you did not make. Do not commit, or discard work, unless you are asked.
- Keep to the sandbox and approval rules that you are given.
- End with a short account of what you changed, how you checked it, and what is left.
"""
_EFFORTS = {
    "none": "Answers at once",
    "low": "Reasons briefly",
    "medium": "Reasons as usual",
    "high": "Reasons at length",
}


def catalog(lengths: dict[str, int]) -> list[dict[str, Any]]:
    """`lengths` has each model's context length, by its name."""
    levels = [{"effort": effort, "description": text} for effort, text in _EFFORTS.items()]
    return [
        {
            "slug": name,
            "display_name": name,
            "priority": index,
            "visibility": "list",
            "supported_in_api": True,
            "context_window": length,
            "max_context_window": length,
            "input_modalities": ["text"],
            "base_instructions": _INSTRUCTIONS,
            "supported_reasoning_levels": levels,
            "support_verbosity": False,
            "shell_type": "unified_exec",
            "apply_patch_tool_type": "freeform",
            "experimental_supported_tools": [],
            "truncation_policy": {"mode": "bytes", "limit": 10_000},  # of a tool's output
        }
        for index, (name, length) in enumerate(lengths.items())
    ]

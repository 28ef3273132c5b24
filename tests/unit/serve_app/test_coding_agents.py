"""The real coding agents, set up as the manual says, against a model that recites a script."""

import json
import os
import re
import shutil
from dataclasses import replace
from typing import NamedTuple

import pytest

from tests.conftest import absent
from tests.support.agents.isolation import new_network
from tests.support.agents.setups import (
    CLAUDE_CODE,
    CODEX,
    OPENCODE,
    PI,
    VERSIONS,
    installed_version,
)
from tests.support.children import ROOT
from tests.support.scripted_model import TEMPLATE, save_scripted_model
from tests.support.serving.servers import eventually, standalone
from tests.support.templates import published

pytestmark = pytest.mark.slow

KEY, BLOCK = "sk-5d1e08c3b7a942", 16
KNOWN_TO_CODEX = "gpt-5.5"  # under which it offers a custom tool
# Only a shell that runs the command joins the word, and only that word leads to the final text.
COMMAND, OUTPUT, FINAL = "echo quince-'jelly'", "quince-jelly", "The shell has answered."
PICTURE = ROOT / "docs/plots/dashboard.png"
PATCH = "*** Begin Patch\n*** Add File: pantry.txt\n+three jars\n*** End Patch\n"


def call(name, arguments, separators=(" ,", " : ")):
    """Reasoning, text and a call. By default its JSON is spaced as no template would write it."""
    return (
        "<think>The user wants something done. I cannot do that with words alone, so I will call "
        "one tool, read what comes back, and then report.</think>Let me see.\n<tool_call>\n"
        f'{{"name": "{name}", "arguments": {json.dumps(arguments, separators=separators)}}}'
        "\n</tool_call>"
    )


SCRIPT = {
    "": "A question for the shell",  # opencode's title
    '"name": "Bash"': call("Bash", {"command": COMMAND}),
    '"name": "bash"': call("bash", {"command": COMMAND, "description": "Print a word"}),
    '"name": "exec_command"': call("exec_command", {"cmd": COMMAND}),
    OUTPUT: FINAL,
    "stocktaking": call("apply_patch", {"input": PATCH}, separators=None),  # under a grammar
    "A pantry.txt": FINAL,  # from Codex's list of the files that a patch added
    "daguerreotype": call("Read", {"file_path": PICTURE.name}),
    "lithograph": call("view_image", {"path": PICTURE.name}),
    "Image left out": FINAL,
}


class Request(NamedTuple):
    prompt: int
    cached: int
    completion: int


@pytest.fixture(scope="module")
def server(request, tmp_path_factory, tool):
    """Its parameter may name one of TRL's templates, which is then served with `tools_first`."""
    for agent in CLAUDE_CODE, CODEX, OPENCODE, PI:
        if installed_version(tool(agent.command[0])) not in VERSIONS.items():
            absent(f"the pinned version of {agent.heading}")
    tool("node")
    network = new_network() or absent("a network namespace")
    name = getattr(request, "param", None)
    template = published(name).read_text() if name else TEMPLATE
    script = (
        {trigger: text.split("</think>")[-1] for trigger, text in SCRIPT.items()}
        if name
        else SCRIPT
    )
    model = save_scripted_model(tmp_path_factory.mktemp("scripted"), script, template)
    env = {"HOME": tmp_path_factory.mktemp("home"), "WARMROUTE_API_KEY": KEY}
    env |= {name: os.environ.get(name, "") for name in ("PYTHONPATH", "OMP_WAIT_POLICY")}
    wrapper = [*network, "env", "-i", *(f"{name}={value}" for name, value in env.items())]
    flags = "--served-model-name", "coder", KNOWN_TO_CODEX
    flags += "--device=cpu", "--kv-cache-tokens=262144", *["--tools-first"] * bool(name)
    with standalone(model, *flags, wrapper=wrapper) as server:
        yield server


@pytest.fixture
def session(server, tmp_path):
    """Runs an agent to its final text, and returns its two turns as the server logged them."""

    def run(agent, project, question):
        for folder in "home", project:
            (tmp_path / folder).mkdir(exist_ok=True)
        start = len(server.log.read_text())
        done = agent.ask(question, server, tmp_path / project, tmp_path / "home", KEY)
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.strip().endswith(FINAL), done.stdout + done.stderr

        def turns():
            lines = re.findall(r"request (id=.*)", server.log.read_text()[start:])
            logged = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines]
            assert {fields["status"] for fields in logged} <= {"200"}, lines
            requests = [
                Request(*(int(fields[f"{name}_tokens"]) for name in Request._fields))
                for fields in logged
                if "prompt_tokens" in fields
            ]
            found = [request for request in requests if request.prompt > 1000]  # not a title
            return len(found) > 1 and found

        first, second = eventually(turns)
        # The answer's last token ends the turn, and the model never reads it.
        assert second.cached >= (first.prompt + first.completion - 1) // BLOCK * BLOCK
        assert first.completion > 2 * BLOCK
        return first, second

    return run


@pytest.mark.parametrize("agent", [CLAUDE_CODE, CODEX, OPENCODE, PI], ids=lambda a: a.command[0])
def test_an_agent_runs_a_command_and_stays_in_the_cache(session, agent):
    _, second = session(agent, "orchard", "What does the shell say?")
    other, _ = session(agent, "lighthouse", "Please print a word for me.")
    print(
        f"\n{agent.heading}: turn 2 reuses {second.cached} of {second.prompt} tokens, and another "
        f"project {other.cached} of {other.prompt} ({other.cached / other.prompt:.0%})"
    )
    assert other.cached >= 0.6 * other.prompt


@pytest.mark.parametrize(
    "edits",
    [
        {"openai-completions": "openai-responses"},
        {"openai-completions": "anthropic-messages", "/v1": ""},
    ],
    ids=["responses", "messages"],
)
def test_pi_speaks_the_other_apis(session, edits):
    session(replace(PI, edits=edits), "orchard", "What does the shell say?")


def test_codex_applies_a_patch_under_a_name_that_it_knows(session, tmp_path):
    command = *CODEX.command, "--sandbox=workspace-write"
    codex = replace(CODEX, command=command, edits={'"coder"': f'"{KNOWN_TO_CODEX}"'})
    session(codex, "orchard", "Write down the stocktaking.")
    assert (tmp_path / "orchard/pantry.txt").read_text() == "three jars\n"


@pytest.mark.parametrize(
    ("agent", "word"),
    [(CLAUDE_CODE, "daguerreotype"), (CODEX, "lithograph")],
    ids=["claude", "codex"],
)
def test_a_session_outlives_an_image_in_a_result(session, tmp_path, agent, word):
    (tmp_path / "gallery").mkdir()
    shutil.copy(PICTURE, tmp_path / "gallery")
    session(agent, "gallery", f"Look at the {word}.")


@pytest.mark.long
@pytest.mark.parametrize("server", ["qwen3_instruct_2507"], indirect=True)
@pytest.mark.parametrize("agent", [CLAUDE_CODE, OPENCODE, PI], ids=lambda a: a.command[0])
def test_tools_first_keeps_the_tools_of_a_template_that_puts_them_last(session, agent):
    test_an_agent_runs_a_command_and_stays_in_the_cache(session, agent)

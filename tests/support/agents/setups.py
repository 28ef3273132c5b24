"""The real coding agents, each set up with the block that the manual gives for it."""

import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.agents.isolation import SYSTEM_PATH, run_beside
from tests.support.children import ROOT

PAGE = ROOT / "docs/coding-agents.md"
VERSIONS = json.loads(Path(__file__).with_name("package.json").read_text())["dependencies"]


@dataclass(frozen=True)
class Agent:
    heading: str  # of its section in the manual
    command: tuple[str, ...]  # that answers one question, which follows it
    offline: dict[str, str] = field(default_factory=dict)  # turns off updates and telemetry
    edits: dict[str, str] = field(default_factory=dict)  # to the manual's block

    def ask(self, question, server, project, home, key):
        """Run one session in the folder `project`, and return the finished process."""
        program, node = (Path(shutil.which(name)) for name in (self.command[0], "node"))
        path = f"{node.parent}:{SYSTEM_PATH}"
        env = {"HOME": str(home), "PATH": path, "WARMROUTE_API_KEY": key} | self.offline
        script = f'{self._set_up(home, server.url)}exec "$@"'
        command = ["sh", "-ec", script, "-", program, *self.command[1:], question]
        needed = program, program.resolve(), node, node.resolve(), project, home
        return run_beside(server.process.pid, command, project, env, needed)

    def _set_up(self, home, url):
        """Write the section's first block to the file that it names, or return it for the shell."""
        section = PAGE.read_text().split(f"\n## {self.heading}\n")[1]
        before, block = re.match(r"(.*?)^```\w+\n(.*?)^```", section, re.M | re.S).groups()
        for old, new in (self.edits | {"http://127.0.0.1:8000": url}).items():
            assert old in block
            block = block.replace(old, new)
        if not (named := re.search(r"`~/(.*?)`", before)):
            return block
        (home / named[1]).parent.mkdir(parents=True, exist_ok=True)
        (home / named[1]).write_text(block)
        return ""


CLAUDE_CODE = Agent(
    "Claude Code",
    ("claude", "--allowedTools=Bash(echo *)", "--print"),
    {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
)
_CODEX_OFFLINE = "--config=check_for_update_on_startup=false", "--config=analytics.enabled=false"
CODEX = Agent("Codex", ("codex", "exec", "--skip-git-repo-check", *_CODEX_OFFLINE))
_OPENCODE_OFFLINE = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE"
OPENCODE = Agent(
    "opencode",
    ("opencode", "run"),
    {f"OPENCODE_DISABLE_{name}": "1" for name in _OPENCODE_OFFLINE}
    | {"npm_config_offline": "true"},
)
PI = Agent("pi", ("pi", "--model", "warmroute/coder", "--print"), {"PI_OFFLINE": "1"})


def installed_version(program):
    """The name and version of the npm package that holds a program."""
    for folder in Path(program).resolve().parents:
        if (folder / "package.json").exists():
            package = json.loads((folder / "package.json").read_text())
            return package.get("name"), package.get("version")
    return None, None

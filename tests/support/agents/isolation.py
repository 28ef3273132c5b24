"""Linux namespaces in which other people's programs see only loopback and an empty home."""

import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.children import ROOT

SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"


def _as_root(*flags):
    """Flags for a user namespace, which root does not need."""
    return flags if os.geteuid() else ()


def new_network():
    """The start of a command that runs in a network of its own, or None if that is not allowed."""
    if sys.platform != "linux" or not (shutil.which("unshare") and shutil.which("nsenter")):
        return None
    script = f'PATH={SYSTEM_PATH} ip link set lo up && exec "$@"'
    command = ["unshare", *_as_root("--map-root-user"), "--net", "sh", "-c", script, "-"]
    return None if subprocess.run([*command, "true"]).returncode else command


def run_beside(pid, command, cwd, env, needed):
    """Run a command in the network of process `pid`, with only `env`. Its children end with it.

    The checkout and the user's real home are covered, unless they hold a path that is `needed`.
    """
    private = ROOT, Path(pwd.getpwuid(os.geteuid()).pw_dir)
    covered = [p for p in private if p.is_dir() and not any(n.is_relative_to(p) for n in needed)]
    cover = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1"; shift; done; shift; exec "$@"'
    wrapper = ["nsenter", f"--target={pid}", "--net", *_as_root("--user", "--preserve-credentials")]
    wrapper += "unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", cover, "-"
    return subprocess.run(
        [*wrapper, *covered, "--", *command],
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )

"""Runs the examples in the docs. A page's `sh` blocks, in order, form a script that a reader can paste.

Commands that a test cannot run, such as those that need a public cluster or a second terminal, go in
`console` blocks after `$ `. Only their command names and flags are checked.
"""

import ast
import asyncio
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text())


def run_python(source, **names):
    """Run a `python` block, which may use top-level `await`, with `names` defined. Returns its variables."""
    code = compile(source, "<docs>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(code, names):
        asyncio.run(coroutine)
    return names


def play(page, folder, network=None, *, patience=400, **variables):
    """Run the page's `sh` blocks in `folder`, and return what they printed.

    `network` replaces the `chain-client localnet` that the reader has in another terminal.
    """
    programs = folder / ".bin"
    programs.mkdir(exist_ok=True)
    for name, arguments in {"chain-client": "-m chain_client", "python": ""}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (programs / name).chmod(0o755)
    variables |= {"PATH": f"{programs}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    variables |= {"RPC": network.rpc_url} if network else {}
    script, transcript = "\n".join(blocks(page, "sh")), folder / ".transcript"
    with transcript.open("wb") as out:
        shell = subprocess.Popen(
            ["bash", "-euxo", "pipefail", "-c", script],
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
            start_new_session=True,
        )
    with suppress(subprocess.TimeoutExpired):
        shell.wait(patience)
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)  # including its background jobs
    printed = transcript.read_text(errors="replace")
    assert shell.wait() == 0, printed[-6000:]
    assert "Traceback" not in printed, printed[-6000:]
    return printed

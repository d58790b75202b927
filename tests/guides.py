"""The docs' commands. A page's `sh` blocks, in order, are a script that a reader can paste.

Commands that need what a test lacks, such as a public cluster or a second terminal, go in `console` blocks
after `$ `. They are checked against the command line's grammar, and not run.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text())


def play(page, folder, network=None, *, before="", patience=400, **variables):
    """Run the page in `folder`, after the script `before`, and return what it printed.

    `network` stands for the `chain-client localnet` that the reader has in another terminal.
    """
    programs = folder / ".bin"
    programs.mkdir(exist_ok=True)
    for name, arguments in {"chain-client": "-m chain_client", "python": ""}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (programs / name).chmod(0o755)
    variables |= {"PATH": f"{programs}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    variables |= {"RPC": network.rpc_url} if network else {}
    script, transcript = "\n".join([before, *blocks(page, "sh")]), folder / ".transcript"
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
        os.killpg(shell.pid, signal.SIGKILL)  # with whatever it left in the background
    printed = transcript.read_text(errors="replace")
    assert shell.wait() == 0, printed[-6000:]
    assert "Traceback" not in printed, printed[-6000:]
    return printed

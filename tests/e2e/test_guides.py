"""The README's and the guides' commands, run as written. Other pages are run beside their subjects."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.e2e.harness import PATIENT
from tests.guides import ROOT, blocks, play


def test_running_a_run(stage):
    stage.write_run(clients=2, steps=5)
    stage.owner_file.unlink()
    stage.run_id = "my-run"
    printed = play("docs/running-a-run.md", stage.folder, stage.network)
    assert "WaitingForMembers" in printed
    assert stage.state().coordinator.run_state == "WaitingForMembers"


def test_joining_a_run(stage):
    stage.run_id = "my-run"
    stage.create_run(clients=1, steps=5, **PATIENT)
    printed = play("docs/joining-a-run.md", stage.folder, stage.network)
    assert not re.search(r"(?m)^(fault|skipped) ", printed)
    folder = re.search(r"its model is in (\S+)", printed)[1]
    assert json.loads((stage.folder / folder / "manifest.json").read_text())["step"] == 5


def test_paying_contributors(stage):
    stage.write_run(clients=1, steps=5, **PATIENT)
    stage.owner_file.unlink()
    printed = play("docs/paying-contributors.md", stage.folder, stage.network)
    assert "Done: claim 12.5 tokens" in printed


def test_depositing(start_network, tmp_path):
    printed = play("docs/depositing.md", tmp_path, start_network(20))
    assert "10 tokens paid in, 10 tokens claimed" in printed


def test_ci_runs_the_readmes_test_command():
    (command,) = [block.strip() for block in blocks("README.md", "sh") if "pytest" in block]
    assert command in (ROOT / ".ci/run").read_text().replace(" --quiet", "")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_readmes_first_command_works_in_a_clone(tmp_path, user_environment):
    """It reaches the package index. The torch here is installed first, to spare a download of gigabytes."""
    from importlib.metadata import version

    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    script = f"pip install torch=={version('torch').partition('+')[0]}\n{blocks('README.md', 'sh')[0]}"
    variables = user_environment | {"PATH": f"{tmp_path / 'venv/bin'}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-euc", script], cwd=tmp_path / "clone", env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "The clients' weights are identical." in done.stdout

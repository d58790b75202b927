import subprocess
import sys

import pytest

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from chain_client.cli.main import main; main()"


@pytest.mark.parametrize("command", [[], ["train"], ["demo"]], ids=str)
def test_help_needs_no_torch(command):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *command, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Usage" in done.stdout


def test_the_node_needs_no_torch():
    code = "import sys, chain_client.node.node; assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)

import sys
from pathlib import Path

# `python -m` puts the working directory first, where a user's trainer.py or localnet.py would hide ours.
if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parents[1]:
    del sys.path[0]

from chain_client.cli.main import main

main()

"""Print a line whenever a run moves on, until it finishes: python follow_run.py --run-id demo"""

import argparse
import asyncio
import sys

from chain_client import Client, UserError


async def follow(rpc: str, run_id: str) -> None:
    shown = None
    async with Client(rpc) as client:
        async for account in client.follow_run(run_id):
            run = account.state.coordinator
            phase, clients = run.run_state.name, len(run.epoch_state.clients)
            line = f"epoch {run.progress.epoch}, step {run.progress.step}: {phase}, {clients} clients"
            if line != shown:
                print(shown := line, flush=True)
            if phase == "Finished":
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rpc", default="localhost")
    parser.add_argument("--run-id", required=True)
    try:
        asyncio.run(follow(**vars(parser.parse_args())))
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

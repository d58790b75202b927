"""Deposit tokens in a mining pool: python deposit.py --pool 0 --amount 12.5 [--yes]"""

import argparse
import asyncio
import sys

from chain_client import Client, UserError


async def deposit(rpc: str, wallet: str | None, pool: int, amount: str, yes: bool) -> None:
    async with Client(rpc, wallet) as client:
        preview = await client.deposit(pool, amount, dry_run=True)
        print(f"{client.address} pays.", *preview.cautions, sep="\n", file=sys.stderr)
        if not yes:
            sys.exit(f"Nothing was sent. Add --yes to deposit {preview.amount:f} of {preview.mint}.")
        receipt = await client.deposit(pool, amount)
        print(f"Deposited {receipt.amount:f} in transaction {receipt.signature}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rpc", default="localhost")
    parser.add_argument("-w", "--wallet", help="a wallet file; otherwise the one that the commands use")
    parser.add_argument("--pool", type=int, required=True)
    parser.add_argument("--amount", required=True, help="kept as text, because a float would round it")
    parser.add_argument("--yes", action="store_true", help="really send it")
    try:
        asyncio.run(deposit(**vars(parser.parse_args())))
    except UserError as error:
        # Do not retry here: after an OutcomeUnknown, whose exit code is 3, that could pay twice.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt as interrupt:
        # A deposit that was cancelled in flight has left a note, with its signature.
        notes = getattr(interrupt.__context__, "__notes__", ["check your deposit before you repeat it"])
        print("interrupted:", *notes, file=sys.stderr)
        sys.exit(130)

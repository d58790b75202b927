"""Deposit tokens in a mining pool: python deposit.py --pool 0 --amount 12.5 [--yes]"""

import argparse
import asyncio
import sys

from chain_client import Client, UserError


async def deposit(rpc: str, wallet: str | None, pool: int, amount: str, yes: bool) -> None:
    async with Client(rpc, wallet) as client:
        preview = await client.deposit(pool, amount, dry_run=True)
        print(*preview.cautions, sep="\n", file=sys.stderr)
        if not yes:
            sys.exit(f"Nothing was sent. Add --yes to deposit {preview.amount:f} of {preview.mint}.")
        receipt = await client.deposit(pool, amount)
        print(f"Deposited {receipt.amount:f} in transaction {receipt.signature}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rpc", default="localhost")
    parser.add_argument("-w", "--wallet", help="a wallet file; otherwise the Solana CLI's")
    parser.add_argument("--pool", type=int, required=True)
    parser.add_argument("--amount", required=True, help="kept as text, because a float would round it")
    parser.add_argument("--yes", action="store_true", help="really send it")
    try:
        asyncio.run(deposit(**vars(parser.parse_args())))
    except UserError as error:
        # Do not retry here: after an OutcomeUnknown, which is one of these, that could pay twice.
        sys.exit(f"error: {error}")

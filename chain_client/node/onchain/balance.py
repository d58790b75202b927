"""Watching the wallet that pays the fees."""

import asyncio
import time
from collections import deque

from solders.pubkey import Pubkey

from chain_client.chain.errors import RpcUnavailable
from chain_client.chain.funds import SIGNATURE_FEE, format_sol
from chain_client.chain.rpc.connection import Connection
from chain_client.node import events

CHECK_SECONDS = 30.0
_RESERVE = 890_880  # the rent that a wallet must itself hold
_FEW_TRANSACTIONS = 200
_FEW_HOURS = 6
_CHECKS_BETWEEN_WARNINGS = 20


class Purse:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque(maxlen=120)

    def warning(self, seconds: float, balance: int) -> str | None:
        """Takes a reading. Says why, if the money will soon be gone."""
        if self._readings and balance > self._readings[-1][1]:
            self._readings.clear()
        self._readings.append((seconds, balance))
        (then, had), spendable = self._readings[0], max(balance - _RESERVE, 0)
        if spendable < _FEW_TRANSACTIONS * SIGNATURE_FEE:
            lasts = f"at most {spendable // SIGNATURE_FEE} more transactions"
        elif had > balance and (hours := spendable / (had - balance) * (seconds - then) / 3600) < _FEW_HOURS:
            lasts = f"about {hours:.1f} more hours"
        else:
            return None
        return f"the wallet has {format_sol(balance)}, which pays for {lasts}; send it SOL"


class Bookkeeper:
    def __init__(self, connection: Connection, wallet: Pubkey, opening: int, report: events.Report) -> None:
        self._connection, self._wallet, self._report = connection, wallet, report
        self._balance, self._spent = opening, 0

    async def watch(self) -> None:
        purse, quiet_checks = Purse(), 0
        while True:
            warning = purse.warning(time.monotonic(), self._balance) if await self.read() else None
            if warning and quiet_checks == 0:
                self._report(events.Trouble(warning))
            quiet_checks = (quiet_checks + 1) % _CHECKS_BETWEEN_WARNINGS if warning else 0
            await asyncio.sleep(CHECK_SECONDS)

    async def read(self) -> bool:
        """The balance, unlike a count of our confirmations, knows of transactions that we gave up on."""
        try:
            balance = await self._connection.balance(self._wallet)
        except RpcUnavailable:  # the subscription reports outages
            return False
        self._balance, self._spent = balance, self._spent + max(self._balance - balance, 0)
        self._report(events.BalanceRead(balance, self._spent))
        return True

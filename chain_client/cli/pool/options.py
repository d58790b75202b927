"""The options that the pool's commands share."""

import re
from typing import Annotated, Any

import typer

from chain_client.chain.amounts import MAX_UNITS, read_amount


def _parse_index(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text.strip()) or int(text) > MAX_UNITS:
        raise typer.BadParameter("give the pool's index, a whole number that `chain-client pool list` shows")
    return int(text)


def amount_option(help: str, *, allow_zero: bool = False) -> Any:
    """What can be checked without the mint is checked before any connection is made."""

    def check(text: str) -> str:
        read_amount(text, allow_zero=allow_zero)
        return text

    return typer.Option(parser=check, metavar="TOKENS", help=help)


Index = Annotated[int, typer.Option("--pool", parser=_parse_index, metavar="INDEX", help="The pool's index.")]

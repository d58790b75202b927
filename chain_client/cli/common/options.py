"""Options that several commands share, with upstream's names and environment variables."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer
from solders.pubkey import Pubkey

from chain_client.chain.rpc.endpoint import unquoted

DEFAULT_RPC = "localhost"


@dataclass(frozen=True, repr=False)
class OptionGroup:
    """Each field is an option. A command under `with_groups` takes them all as one parameter."""


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    groups: dict[str, type[OptionGroup]] = {}
    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(group := parameter.annotation, type) and issubclass(group, OptionGroup):
            groups[parameter.name] = group
            parameters += [
                inspect.Parameter(f.name, parameter.KEYWORD_ONLY, default=f.default, annotation=f.type)
                for f in fields(group)
            ]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    def run(**options: Any) -> None:
        made = {
            name: group(**{f.name: options.pop(f.name) for f in fields(group)})
            for name, group in groups.items()
        }
        command(**options, **made)

    return signed_as(run, command, parameters)


def signed_as(
    wrapper: Callable[..., None], command: Callable[..., Any], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    """Typer reads a command's name, help and options off the function."""
    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def panel(title: str) -> Callable[..., Any]:
    """Makes the options that `--help` shows under this title."""

    def option(help: str, variable: str | None = None, *names: str, **more: Any) -> Any:
        return typer.Option(*names, envvar=variable, help=help, rich_help_panel=title, **more)

    return option


def parse_key(text: str) -> Pubkey:
    try:
        return Pubkey.from_string(unquoted(text))
    except ValueError:
        # The text is not quoted: it may be a secret key, pasted by mistake.
        raise typer.BadParameter("not a public key; give 32 bytes in base58, about 44 characters") from None


def parse_run_id(text: str) -> str:
    if not text.strip('"'):
        raise typer.BadParameter("the run id is empty")
    return text.strip('"')


def key_option(help: str, *names: str, envvar: str | None = None) -> Any:
    return typer.Option(*names, envvar=envvar, parser=parse_key, metavar="KEY", help=help)


Rpc = Annotated[
    str,
    typer.Option(
        "--rpc",
        envvar="RPC",
        metavar="URL",
        help="Solana RPC, or localhost, devnet, testnet, mainnet-beta.",
        rich_help_panel="Cluster",
    ),
]
WsRpc = Annotated[
    str | None,
    typer.Option(
        "--ws-rpc",
        envvar="WS_RPC",
        metavar="URL",
        help="Its WebSocket, if not at the next port.",
        rich_help_panel="Cluster",
    ),
]
WalletPath = Annotated[
    Path | None,
    typer.Option(
        "--wallet-private-key-path",
        "-w",
        envvar="WALLET_PRIVATE_KEY_PATH",
        readable=False,
        help="Wallet file. Otherwise RAW_WALLET_PRIVATE_KEY, or the Solana CLI's wallet.",
    ),
]
RunId = Annotated[
    str,
    typer.Option("--run-id", "-r", envvar="RUN_ID", parser=parse_run_id, metavar="ID", help="The run's id."),
]
Authorizer = Annotated[
    Pubkey | None,
    key_option(
        "The key that made this wallet its delegate, if one did.", "--authorizer", envvar="AUTHORIZER"
    ),
]
Address = Annotated[
    Pubkey | None,
    key_option("The wallet to look at, if not yours.", "--address", "--wallet", "--user", envvar="ADDRESS"),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and everything else on standard error.")]
TreasurerIndex = Annotated[
    int | None,
    typer.Option(
        envvar="TREASURER_INDEX",
        min=0,
        max=2**64 - 1,
        metavar="N",
        help="The run's number at the treasurer. Found, or derived from the run id, if not given.",
    ),
]

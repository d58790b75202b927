"""The methods that read accounts."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field
from solders.account import Account
from solders.pubkey import Pubkey

from localnet.embedded import tokens
from localnet.embedded.bank import Bank
from localnet.rpc.encoding import encode_account, encode_accounts, in_context
from localnet.rpc.params import U64, AccountConfig, Address, Config, Methods, ProgramConfig, RpcOptions
from localnet.rpc.protocol import invalid_params

methods = Methods()
_LARGEST_ACCOUNT = 10 * 1024 * 1024


class TokenFilter(RpcOptions):
    mint: Address | None = None
    program_id: Address | None = None


@methods.add
def get_balance(bank: Bank, address: Address, config: Config = Config()) -> Any:
    return in_context(bank, config, bank.accounts.balance(address))


@methods.add
def get_account_info(bank: Bank, address: Address, config: AccountConfig = AccountConfig()) -> Any:
    account = bank.accounts.get(address)
    return in_context(bank, config, account and encode_account(bank, address, account, config))


@methods.add
def get_multiple_accounts(
    bank: Bank,
    addresses: Annotated[list[Address], Field(max_length=100)],
    config: AccountConfig = AccountConfig(),
) -> Any:
    found = ((address, bank.accounts.get(address)) for address in addresses)
    return in_context(bank, config, [each for _, each in encode_accounts(bank, found, config, "base64")])


@methods.add
def get_program_accounts(bank: Bank, program: Address, config: ProgramConfig = ProgramConfig()) -> Any:
    found = (pair for pair in bank.accounts.owned_by(program) if config.matches(pair[1].data))
    reply = in_context(bank, config, _keyed(bank, found, config))
    return reply if config.with_context else reply["value"]


@methods.add
def get_minimum_balance_for_rent_exemption(bank: Bank, size: U64, config: Config = Config()) -> int:
    if size > _LARGEST_ACCOUNT:
        raise invalid_params(f"Invalid param: an account holds at most {_LARGEST_ACCOUNT} bytes")
    return bank.svm.minimum_balance_for_rent_exemption(size)


@methods.add
def get_token_account_balance(bank: Bank, address: Address, config: Config = Config()) -> Any:
    token_account = tokens.parse_token_account(_existing(bank, address), bank.accounts)
    if token_account is None:
        raise invalid_params("Invalid param: not a Token account")
    return in_context(bank, config, token_account["tokenAmount"])


@methods.add
def get_token_supply(bank: Bank, address: Address, config: Config = Config()) -> Any:
    mint = tokens.parse_mint(_existing(bank, address))
    if mint is None:
        raise invalid_params("Invalid param: not a Token mint")
    return in_context(bank, config, tokens.amount(int(mint["supply"]), mint["decimals"]))


@methods.add
def get_token_accounts_by_owner(
    bank: Bank, owner: Address, which: TokenFilter, config: AccountConfig = AccountConfig()
) -> Any:
    program = _existing(bank, which.mint).owner if which.mint else which.program_id
    if program is None or program not in tokens.PROGRAMS:
        raise invalid_params("Invalid param: name a Token mint or a Token program")
    found = (
        (address, account)
        for address, account in bank.accounts.owned_by(program)
        if (token_account := tokens.parse_token_account(account, bank.accounts))
        and token_account["owner"] == str(owner)
        and (which.mint is None or token_account["mint"] == str(which.mint))
    )
    return in_context(bank, config, _keyed(bank, found, config))


def _existing(bank: Bank, address: Pubkey) -> Account:
    account = bank.accounts.get(address)
    if account is None:
        raise invalid_params("Invalid param: could not find account")
    return account


def _keyed(bank: Bank, found: Iterable[tuple[Pubkey, Account]], config: AccountConfig) -> list[Any]:
    encoded = encode_accounts(bank, found, config, "binary")
    return [{"pubkey": str(address), "account": account} for address, account in encoded]

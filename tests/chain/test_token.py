import asyncio

import pytest
from solders.keypair import Keypair
from solders.pubkey import Pubkey
from spl.token import instructions as spl
from spl.token.constants import TOKEN_2022_PROGRAM_ID, TOKEN_PROGRAM_ID

from chain_client.chain.programs.faucet import Faucet
from chain_client.chain.programs.token import USDC, Mint, read_mint, read_token_account
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.chain.tx.sender import airdrop
from chain_client.errors import UserError
from tests.chain.pools import Token
from tests.chain.support import fresh_id, result


def test_only_usdc_is_named():
    assert Mint(USDC, 6).format(12_500_000) == "12.5 USDC"
    assert [Mint(Pubkey.default(), 2).format(units) for units in (100, 1000)] == ["1 token", "10 tokens"]


async def test_what_is_not_a_classic_mint_is_named(connection, owner):
    token, wallet = await Token.create(owner, decimals=3), owner.payer.pubkey()
    await token.give(wallet, 1)
    assert await read_mint(connection, token.address) == Mint(token.address, 3)
    newer = await Token.create(owner, program=TOKEN_2022_PROGRAM_ID)
    for address, message in {
        newer.address: "Token-2022",
        token.account(wallet): f"{token.account(wallet)}.*{token.address}",
        wallet: f"{wallet}.*mint",
        Keypair().pubkey(): "no mint",
    }.items():
        with pytest.raises(UserError, match=message):
            await read_mint(connection, address)


async def test_an_account_that_cannot_pay_says_why(connection, owner):
    token, stranger = await Token.create(owner), Keypair().pubkey()
    short, delegated, frozen, transferred = await asyncio.gather(*(token.holder(5) for _ in range(4)))
    await token.approve(delegated, stranger)
    await token.freeze(frozen.payer.pubkey())
    wallet = transferred.payer.pubkey()
    handover = token.account(wallet), spl.AuthorityType.ACCOUNT_OWNER, wallet, [], stranger
    await transferred.send([spl.set_authority(spl.SetAuthorityParams(TOKEN_PROGRAM_ID, *handover))])
    # Lamports at an account's address do not make it a token account.
    await airdrop(connection, token.account(owner.payer.pubkey()), 10**7)

    for sender, message in [
        (owner, " 7 tokens.* 0: .*token account"),
        (short, " 7 tokens.* 5 tokens.* 2 tokens"),
        (delegated, f" 7 tokens.* 5 tokens.*{stranger}.* revoke"),
        (frozen, " 7 tokens.* 5 tokens.* frozen"),
        (transferred, f"{stranger}.* owner"),
    ]:
        account = await read_token_account(connection, sender.payer.pubkey(), token.mint)
        with pytest.raises(UserError, match=message):
            account.require_units(7_000_000, "the deposit")


async def test_the_faucet_makes_each_token_once(connection):
    name, wallet = fresh_id(), Keypair().pubkey()
    first, second = await asyncio.gather(Faucet.open(connection, name, 2), Faucet.open(connection, name, 2))
    assert first.mint == second.mint == (await Faucet.open(connection, name)).mint
    assert [(await faucet.give(wallet, "1.25")).units for faucet in (first, second)] == [125, 250]
    with pytest.raises(UserError, match=r"2 decimals.*--decimals"):
        await Faucet.open(connection, name, 9)
    with pytest.raises(UserError, match=r"184467440737095513\.65 "):
        await first.give(wallet, "184467440737095516.15")


async def test_the_faucet_refuses_a_tunnel_to_a_public_cluster(relay):
    relay.tamper["getGenesisHash"] = [result("EtWTRABZaYq6iMfeYKouRu166VU2xqa1wcaWoxPkrZBG")]
    with pytest.raises(UserError, match="devnet"):
        await Faucet.open(relay.connection, "test")
    assert set(relay.calls) == {"getGenesisHash"}


async def test_the_faucet_refuses_another_machine_without_asking_it(relay, monkeypatch):
    monkeypatch.setattr(Endpoint, "is_loopback", False)
    monkeypatch.setenv("NO_PROXY", "*")
    async with Connection(relay.connection.endpoint) as connection:
        with pytest.raises(UserError, match="chain-client localnet"):
            await Faucet.open(connection, "test")
    assert not relay.calls

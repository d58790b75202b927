"""Invalid variants of an instruction, as lists of (call, the error that Anchor gives)."""

from solders.pubkey import Pubkey
from spl.token.constants import TOKEN_2022_PROGRAM_ID

from tests.localnet.programs.harness import AUTHORIZER, OK, with_account, with_accounts, with_data
from tests.localnet.programs.tokens import TOKEN

INVALID_DATA = "InvalidAccountData"
UNINITIALIZED = "UninitializedAccount"


def assert_each_fails(chain, call, cases):
    """The valid call must then succeed, even with bytes and accounts to spare."""
    for bad_call, error in cases:
        outcome = chain.send(bad_call)
        assert outcome.result == error, (error, outcome, bad_call.accounts)
    padded = with_accounts(with_data(call, call.data + b"\xff"), [*call.accounts, call.accounts[0]])
    assert chain.send(padded).result == OK


def of_shape(chain, call):
    """Short data, a short list, and each signature, write permission and program in turn."""
    cases = [(with_data(call, bytes(8) + call.data[8:]), 101), (with_data(call, call.data[:7]), 101)]
    if len(call.data) > 8:
        cases.append((with_data(call, call.data[:-1]), 102))
    for index, account in enumerate(call.accounts):
        cases.append((with_accounts(call, call.accounts[:index]), 3005))
        if account.is_signer:
            cases.append((with_account(call, index, flags="w" * account.is_writable), 3010))
        if account.is_writable:
            cases.append((with_account(call, index, flags="s" * account.is_signer), 2000))
        if (found := chain.svm.get_account(account.pubkey)) and found.executable:
            cases.append((with_account(call, index, AUTHORIZER), 3008))
    return cases


def swapped(call, index, *cases):
    return [(with_account(call, index, key), error) for key, error in cases]


def of_state(chain, call, index, used=None):
    """For an account of a program's own, whose encoding takes `used` bytes if it is Borsh."""
    account = chain.svm.get_account(call.accounts[index].pubkey)
    cases = [
        (Pubkey.new_unique(), 3012),
        (chain.wallet(), 3007),
        (chain.plant(account.data, AUTHORIZER), 3007),
        (chain.plant(account.data[:7], account.owner), 3001),
        (chain.plant(bytes(8) + account.data[8:], account.owner), 3002),
    ]
    if used:
        cases.append((chain.plant(account.data[: used - 1], account.owner), 3003))
    return swapped(call, index, *cases)


def of_token_state(chain, call, index):
    """For a mint or a token account."""
    data = chain.data(call.accounts[index].pubkey)
    return swapped(
        call,
        index,
        (Pubkey.new_unique(), 3012),
        (chain.plant(data, TOKEN_2022_PROGRAM_ID), 3007),
        (chain.plant(data + b"\0", TOKEN), INVALID_DATA),
        (chain.plant(bytes(len(data)), TOKEN), UNINITIALIZED),
    )


def of_transfer(chain, call, token, other_token):
    """For the signer, its token account, the PDA and its vault, which open each call that moves tokens."""
    signer, own, pda, vault = (account.pubkey for account in call.accounts[:4])
    stranger = chain.signer().pubkey()
    delegated = chain.plant(chain.data(own), TOKEN)
    chain.patch(delegated, 72, b"\1")
    return [
        *swapped(call, 0, (stranger, 2003)),
        *of_token_state(chain, call, 1),
        *swapped(call, 1, (token.give(stranger), 2003), (other_token.give(signer), 2003)),
        *swapped(call, 1, (delegated, 2003), (vault, 2003), (token.mint, INVALID_DATA)),
        *of_token_state(chain, call, 3),
        *swapped(call, 3, (own, 2015), (other_token.give(pda), 2009), (token.second_account(pda), 2009)),
    ]

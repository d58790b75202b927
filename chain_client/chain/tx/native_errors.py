"""The errors of Solana's own programs, which ours pass on by number."""

from solders.pubkey import Pubkey

SYSTEM = Pubkey.default()
TOKEN = Pubkey.from_string("TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA")
ASSOCIATED_TOKEN = Pubkey.from_string("ATokenGPvbdGVxr1b2hvZbsiqW5xWH25efTNsLJA8knL")
NOT_ENOUGH_LAMPORTS = 1

# Each in the order of its numbers, from 0.
_SYSTEM = {
    "AccountAlreadyInUse": "the account already exists",
    "ResultWithNegativeLamports": "the payer has too little SOL",
    "InvalidProgramId": "an account cannot be given to that program",
    "InvalidAccountDataLength": "an account cannot have that size",
    "MaxSeedLengthExceeded": "a seed is longer than 32 bytes",
    "AddressWithSeedMismatch": "an address does not follow from its seed",
}
_TOKEN = {
    "NotRentExempt": "the account holds too little SOL for its rent",
    "InsufficientFunds": "the paying token account holds less than the amount; move less, or fund it first",
    "InvalidMint": "that address is not a token mint; check it",
    "MintMismatch": "a token account is for another mint; check the mint",
    "OwnerMismatch": "the wallet does not own that token account or mint; check -w",
    "FixedSupply": "no more of this token can be minted",
    "AlreadyInUse": "the account already exists",
    "InvalidNumberOfProvidedSigners": "the wrong number of signers was given",
    "InvalidNumberOfRequiredSigners": "the wrong number of signers is required",
    "UninitializedState": "a token account or mint has not been set up",
    "NativeNotSupported": "this cannot be done with wrapped SOL",
    "NonNativeHasBalance": "the token account is not empty",
    "InvalidInstruction": "the instruction is not one that it knows",
    "InvalidState": "the token account's state does not allow this",
    "Overflow": "the amount would overflow a balance; move less",
    "AuthorityTypeNotSupported": "the account has no such authority",
    "MintCannotFreeze": "this token cannot be frozen",
    "AccountFrozen": "a token account is frozen; only the token's freeze authority can thaw it",
    "MintDecimalsMismatch": "the mint has another number of decimals",
    "NonNativeNotSupported": "this can be done only with wrapped SOL",
}
_PROGRAMS = {
    SYSTEM: ("the System program", _SYSTEM),
    TOKEN: ("the token program", _TOKEN),
    ASSOCIATED_TOKEN: (
        "the associated token program",
        {"InvalidOwner": "the wallet's usual token account now belongs to someone else; use another wallet"},
    ),
}


def describe(program: Pubkey, code: int) -> tuple[str, tuple[str, str] | None]:
    """What to call the program, and the error's name and message if it is known."""
    title, errors = _PROGRAMS.get(program, (f"the program {program}", {}))
    return title, list(errors.items())[code] if 0 <= code < len(errors) else None

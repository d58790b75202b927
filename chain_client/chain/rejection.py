"""Turning a failed transaction's error, in the RPC's JSON form, into ours."""

from collections.abc import Sequence
from typing import Any

from solders.instruction import Instruction
from solders.pubkey import Pubkey

from chain_client.chain.errors import ProgramError
from chain_client.chain.funds import too_poor
from chain_client.errors import UserError
from chain_client.text import printable
from idl.program import load

_PROGRAMS = ("coordinator", "authorizer")
# The System program's codes. Ours pass them on when they create an account, and have none so low.
_ADDRESS_IN_USE = 0
_NOT_ENOUGH_LAMPORTS = 1


def explain(error: Any, instructions: Sequence[Instruction], payer: Pubkey) -> UserError:
    match error:
        case "AccountNotFound" | "InsufficientFundsForFee" | {"InsufficientFundsForRent": _}:
            return too_poor(payer, "has too little SOL to pay for a transaction")
        case "ProgramAccountNotFound" | "InvalidProgramForExecution":
            return ProgramError("Psyche's programs are not deployed on this cluster; check --rpc")
        case {"InstructionError": [int(index), cause]} if 0 <= index < len(instructions):
            return _explain_instruction(cause, instructions[index], payer)
    return ProgramError(f"the cluster rejected the transaction: {printable(str(error), 200)}")


def _explain_instruction(cause: Any, instruction: Instruction, payer: Pubkey) -> UserError:
    program = next((p for p in map(load, _PROGRAMS) if p.address == instruction.program_id), None)
    action = program and program.instruction_name(instruction.data)
    action = action or f"an instruction for {instruction.program_id}"
    code = cause.get("Custom") if isinstance(cause, dict) else None
    if not isinstance(code, int):
        return ProgramError(f"{action} aborted: {printable(str(cause), 200)}")
    if program or instruction.program_id == Pubkey.default():
        if code == _NOT_ENOUGH_LAMPORTS:
            return too_poor(payer, "has too little SOL to pay for a new account")
        if code == _ADDRESS_IN_USE:
            return ProgramError(f"{action} failed: the account already exists", "AccountAlreadyInUse", code)
    if program and (known := program.error(code)):
        name, message = known
        return ProgramError(f"{action} was refused ({name}): {message}", name, code)
    return ProgramError(f"{action} was refused with error {code}", code=code)

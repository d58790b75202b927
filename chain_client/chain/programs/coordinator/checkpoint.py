"""Telling a run where its model was uploaded."""

from solders.signature import Signature

from chain_client.chain.programs.coordinator.run import Run, check_text
from chain_client.chain.tx.sender import Sender
from chain_client.errors import UserError
from chain_client.protocol.model import HubCheckpoint, P2PCheckpoint, P2PGcsCheckpoint

NAME_BYTES = 64  # of a repository, a revision, a bucket or a prefix


async def report_upload(sender: Sender, run_id: str, repo: str, revision: str | None) -> Signature:
    """Only a client of the current epoch may report one."""
    check_text("--repo", repo, NAME_BYTES)
    check_text("--revision", revision or "", NAME_BYTES)
    if not repo.strip():
        raise UserError("--repo is empty; give a repository such as org/model")
    run = await Run.find(sender.connection, run_id)
    stored = (await run.read()).state.coordinator.llm.checkpoint
    # The chain would take the fee and ignore the report.
    if not isinstance(stored, HubCheckpoint | P2PCheckpoint | P2PGcsCheckpoint):
        raise UserError(
            f"run {run_id!r} has a {stored.variant} checkpoint, which a Hub upload cannot replace; "
            "its owner can change it with `chain-client update-config`"
        )
    return await sender.send([run.checkpoint(sender.payer.pubkey(), HubCheckpoint(repo, revision or None))])

"""What keeps a client from joining, and what steers its plans."""

import json
from dataclasses import replace
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from chain_client.errors import UserError
from chain_client.node import events
from chain_client.node.access import AccessPolicy
from chain_client.node.epoch_loop import EpochLoop
from chain_client.node.settings import Settings
from chain_client.node.status import RunStateCache
from chain_client.node.training import trainer
from chain_client.protocol.model import HubCheckpoint, LocalData, P2PCheckpoint
from tests.protocol import states
from trainer.errors import TrainerError
from trainer.parallelism import Machine, NoPlan

LOCAL = AccessPolicy(local_chain=True)


def model(folder, width):
    config = {"model_type": "llama", "vocab_size": 256, "num_hidden_layers": 32, "num_attention_heads": 4}
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(config | {"hidden_size": width, "intermediate_size": width})
    )
    return folder


@pytest.fixture
def later_epoch(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/tokens.bin").write_bytes(bytes(1 << 20))

    def state(folder, kind=P2PCheckpoint, data="data"):
        llm = {"checkpoint": kind(str(folder)), "data_location": LocalData(str(tmp_path / data))}
        return states.changed(states.waiting(1), progress={"epoch": 1, "step": 9}, llm=llm)

    return state


@pytest.fixture
def reports():
    return []


@pytest.fixture
def bench(monkeypatch, tmp_path, reports):
    """On a made-up card, whose engine is never started."""
    engine = MagicMock()
    engine.__aenter__.return_value = Mock(layout=Mock(devices=("cuda:0",)), set_layout=AsyncMock())
    monkeypatch.setattr(trainer, "Engine", Mock(return_value=engine))
    monkeypatch.setattr(trainer, "discover", lambda _: Machine.from_text("H100", host_memory=1 << 35))
    return trainer.LocalTrainer(states.wallet(0), Mock(), Settings(tmp_path, Mock(), LOCAL), reports.append)


async def plan_ahead(bench, state, reports, own=None, policy=LOCAL):
    rota = EpochLoop(states.identity(0), RunStateCache(state), Mock(newest_folder=own), bench, reports.append)
    await rota.plan_ahead(policy)


@pytest.mark.parametrize("kind", [HubCheckpoint, P2PCheckpoint])
async def test_a_machine_too_small_for_the_chains_model_stays_out(
    bench, later_epoch, reports, tmp_path, kind
):
    with pytest.raises(NoPlan, match="the model that the chain names"):
        await plan_ahead(bench, later_epoch(model(tmp_path / "huge", 1 << 15), kind), reports)


async def test_our_own_snapshot_outranks_the_chain_unless_it_is_damaged(
    bench, later_epoch, reports, tmp_path
):
    huge, small = model(tmp_path / "huge", 1 << 15), model(tmp_path / "small", 64)
    with pytest.raises(NoPlan):
        await plan_ahead(bench, later_epoch(small), reports, own=huge)
    await plan_ahead(bench, later_epoch(huge), reports, own=small)
    (huge / "config.json").write_text("{")
    await plan_ahead(bench, later_epoch(small), reports, own=huge)
    assert [type(event) for event in reports] == [events.Planned]


async def test_only_the_chains_config_may_be_missing(bench, later_epoch, reports, tmp_path):
    absent, small = tmp_path / "absent", model(tmp_path / "small", 64)
    await plan_ahead(bench, later_epoch(absent), reports)
    assert "planning waits" in str(reports)
    for folder in (absent, small):
        with pytest.raises(TrainerError, match="nowhere"):
            await plan_ahead(bench, later_epoch(folder, data="nowhere"), reports)
    with pytest.raises(UserError, match="the run's data is the local path"):
        await plan_ahead(bench, later_epoch(absent), reports, policy=replace(LOCAL, local_chain=False))


async def test_a_models_table_steers_the_plans_for_its_snapshots_alone(bench, later_epoch, reports, tmp_path):
    source = model(tmp_path / "source", 64)
    entry = {"dp": 1, "tp": 1, "micro_batch_size": 5}
    (source / "parallelism_data.json").write_text(json.dumps({"H100": {"1": entry}}))
    for folder in (source, model(tmp_path / "snapshot", 64), model(tmp_path / "other", 128)):
        await bench.arrange(later_epoch(source), folder / "config.json")
        await bench.close()
    assert ["micro batch 5" in event.summary for event in reports] == [True, True, False]

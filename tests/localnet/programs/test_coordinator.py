"""The coordinator's rules, without the recorded traces, and where they do not reach."""

import struct

import pytest

from tests.localnet.programs.harness import ABORT, COORDINATOR, OK, SYSTEM
from tests.localnet.programs.runs import ACCOUNT_SIZE, Run, bloom, config, hub, model

HUB, P2P = 2, 3
ADDRESS_IN_USE = 0  # the System program's error
INVALID_WITNESS, DUPLICATE_WITNESS, INVALID_HEALTH_CHECK, HALTED = 6011, 6013, 6014, 6015


def test_an_epoch_drains_for_two_rounds_and_pays_its_clients(chain, run):
    run.start()
    chain.do(run.set_future_epoch_rates(101))
    run.advance_to("Cooldown")
    assert (run["step"], run["first_client_earned"], run["checkpoint"]) == (4, 0, HUB)
    run.advance()
    assert (run.state, run["epoch"], run["epoch_start_data_index"]) == ("Waiting", 1, 3 * 300)
    assert (run["first_client_earned"], run["checkpoint"]) == (50, P2P)


def test_a_run_finishes_at_its_last_step(chain, run):
    run.start(total_steps=3).advance_to("Finished")
    assert run["step"] == 3
    assert chain.send(run.tick()).result == HALTED


def test_a_pause_waits_for_cooldown_and_cancels_the_pay(chain, run):
    run.start()
    chain.do(run.set_future_epoch_rates(100))
    run.advance_to("Train")
    chain.do(run.set_paused(True))
    assert run.state == "Train"
    run.advance_to("Paused")
    assert (run["step"], run["first_client_earned"]) == (2, 0)


@pytest.mark.parametrize(("newcomers", "checkpoint"), [(1, P2P), (2, HUB)])
def test_the_model_stays_with_peers_only_if_one_of_them_stays(chain, run, newcomers, checkpoint):
    run.start().advance_to("Waiting")
    chain.do(run.checkpoint(hub(b"org/trained")))
    for client in [*run.clients[newcomers:], *(chain.wallet() for _ in range(newcomers))]:
        chain.do(run.join_run(client))
    run.advance()
    assert (run.state, run["checkpoint"], run["repo"].rstrip(b"\0")) == ("Warmup", checkpoint, b"org/trained")


def test_witnesses_prove_their_place_once_and_the_last_cuts_training_short(chain, run):
    run.start().advance_to("Train")
    someone_elses = run.signed(run.clients[1], "witness", run.witness(0).data[8:])
    assert chain.send(someone_elses).result == INVALID_WITNESS
    chain.do(run.witness(0))
    assert (chain.send(run.witness(0)).result, run.state) == (DUPLICATE_WITNESS, "Train")
    chain.do(run.witness(1))
    assert run.state == "Witness"


def test_only_a_client_that_the_witnesses_missed_can_be_dropped(chain, run):
    run.start(clients=3, epoch_time=1000).advance_to("Train")
    for _ in range(2):
        assert chain.send(run.health_check(1)).result == INVALID_HEALTH_CHECK
        run.advance(run.witness(0, participants=bloom(run.clients[0], run.clients[2])))
        run.advance()
    assert chain.send(run.health_check(0)).result == INVALID_HEALTH_CHECK
    chain.do(run.health_check(1))
    assert run["clients"] == 3
    run.advance_to("Train")
    assert (run["clients"], run["exited_clients"]) == (2, 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"epoch": 2**16 - 1},
        {"nonce": 2**64 - 1},
        {"first_client_earned": 2**64 - 50},
        {"config": config(cooldown_time=2**64 - 1)},
        {"max_seq_len": 2**32 - 1, "rounds_head": 0, "first_round_data_index": 2**32 + 2},
        {"max_seq_len": 1, "rounds_head": 0, "first_round_data_index": 2**64 - 300},
    ],
    ids=["epoch", "nonce", "earned", "deadline", "tokens", "data index"],
)
def test_an_overflow_aborts(chain, run, fields):
    run.start()
    chain.do(run.set_future_epoch_rates(100))
    run.advance_to("Cooldown").overwrite(**fields)
    chain.wait(10)
    assert chain.send(run.tick()).result == ABORT


def test_the_first_start_resets_the_step_but_keeps_the_rest_of_the_progress(chain, run):
    chain.do(run.init_coordinator())
    chain.do(run.update(config=config(), model=model(), progress=struct.pack("<HIQ", 7, 50, 900)))
    chain.do(run.set_paused(False))
    assert (run["epoch"], run["step"], run["epoch_start_data_index"]) == (7, 1, 900)


def test_a_long_client_version_is_cut_at_creation_and_refused_later(chain, run):
    chain.do(run.init_coordinator(client_version=b"a" * 97))
    assert (run["client_version"], run["nonce"]) == (b"a" * 96, 0)
    assert chain.send(run.update_client_version(b"b" * 97)).result == ABORT
    chain.do(run.update_client_version(b"b"))
    assert (run["client_version"], run["nonce"]) == (b"b".ljust(96, b"\0"), 0)


@pytest.mark.parametrize(("length", "result"), [(0, OK), (32, OK), (33, ABORT)])
def test_a_run_id_is_at_most_32_bytes(chain, length, result):
    assert chain.send(Run(chain, b"x" * length).init_coordinator()).result == result


@pytest.mark.parametrize("lamports", [1, 10**9])
def test_lamports_sent_to_the_instance_do_not_block_the_run_id(chain, run, lamports):
    chain.put(run.instance, b"", SYSTEM, lamports)
    chain.do(run.init_coordinator(), run.set_future_epoch_rates(1))
    assert chain.svm.get_account(run.instance).owner == COORDINATOR
    assert chain.balance(run.instance) == max(lamports, chain.rent(173))


def test_a_run_id_is_taken_until_the_run_is_freed(chain, run):
    chain.do(run.allocate(), run.init_coordinator(), run.set_future_epoch_rates(1))
    assert chain.send(Run(chain).init_coordinator()).result == ADDRESS_IN_USE

    before = chain.balance(run.owner)
    chain.do(run.free_coordinator(spill=run.owner))
    assert chain.balance(run.owner) - before == chain.rent(173) + chain.rent(ACCOUNT_SIZE)
    assert (chain.data(run.instance), chain.data(run.address)) == (None, None)

    chain.do(run.allocate(), run.init_coordinator())
    assert run["nonce"] == 0

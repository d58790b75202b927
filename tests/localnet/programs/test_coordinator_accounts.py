"""Every account that the coordinator is given is checked, with Anchor's numbers and in Anchor's order."""

import pytest
from solders.instruction import Instruction
from solders.pubkey import Pubkey

from localnet import program_path
from tests.localnet.programs.harness import AUTHORIZER, COORDINATOR, OK, meta, with_account, with_accounts
from tests.localnet.programs.runs import Run, hub

OWNER_CALLS = {
    "free_coordinator": lambda run: run.free_coordinator(spill=run.chain.wallet()),
    "update": lambda run: run.update(),
    "update_client_version": lambda run: run.update_client_version(b"1"),
    "set_future_epoch_rates": lambda run: run.set_future_epoch_rates(1),
    "set_paused": lambda run: run.set_paused(True),
}
CALLS = OWNER_CALLS | {
    "join_run": lambda run: run.join_run(run.clients[0]),
    "tick": lambda run: run.tick(),
    "witness": lambda run: run.witness(0),
    "warmup_witness": lambda run: run.warmup_witness(0),
    "health_check": lambda run: run.health_check(0),
    "checkpoint": lambda run: run.checkpoint(hub(b"org/model")),
}
INSTANCE, ACCOUNT = -2, -1


@pytest.fixture
def training(run):
    return run.start().advance_to("Witness").advance_to("Train")


def planted(chain, data, owner=COORDINATOR):
    address = chain.signer().pubkey()
    chain.put(address, data, owner)
    return address


@pytest.mark.parametrize("name", CALLS)
def test_each_error_has_its_number(chain, training, name):
    call = CALLS[name](training)
    instance, account = chain.data(training.instance), chain.data(training.address)
    absent = chain.signer().pubkey()
    cases = [
        (with_accounts(call, call.accounts[:-1]), 3005),
        (with_account(call, 0, flags=""), 3010),
        (with_account(call, INSTANCE, absent), 3012),
        (with_account(call, INSTANCE, planted(chain, instance, AUTHORIZER)), 3007),
        (with_account(call, INSTANCE, planted(chain, instance[:7])), 3001),
        (with_account(call, INSTANCE, training.address), 3002),
        (with_account(call, INSTANCE, planted(chain, instance[:110])), 3003),
        (with_account(call, INSTANCE, planted(chain, instance)), 2006),
        (with_account(call, ACCOUNT, absent), 3007),
        (with_account(call, ACCOUNT, planted(chain, account[:7])), 3001),
        (with_account(call, ACCOUNT, training.instance), 3002),
        (with_account(call, ACCOUNT, flags=""), 2000),
        (with_account(call, ACCOUNT, planted(chain, account)), 2003),
        # Every account's kind is checked before any account's constraints.
        (with_account(with_account(call, INSTANCE, planted(chain, instance)), ACCOUNT, absent), 3007),
    ]
    assert [chain.send(bad_call).result for bad_call, _ in cases] == [number for _, number in cases]


@pytest.mark.parametrize("name", OWNER_CALLS)
def test_only_the_main_authority_administers(chain, training, name):
    assert chain.send(with_account(CALLS[name](training), 0, chain.wallet())).result == 2003


@pytest.mark.parametrize("name", ["witness", "warmup_witness", "health_check", "checkpoint"])
def test_only_clients_report(chain, training, name):
    assert chain.send(with_account(CALLS[name](training), 0, chain.wallet())).result == 6007


def test_init_coordinator(chain, run):
    call = run.init_coordinator()
    cases = [
        (with_accounts(call, call.accounts[:-1]), 3005),
        (with_account(call, 0, flags="w"), 3010),
        (with_account(call, 3, AUTHORIZER), 3008),
        (with_account(call, 1, chain.signer()), 2006),
        (with_account(call, 0, flags="s"), 2000),
        (with_account(call, 1, flags=""), 2000),
        (with_account(call, 2, flags=""), 2000),
        (with_account(call, 2, chain.wallet()), 2004),
        (with_account(call, 2, planted(chain, bytes(119_161))), 6002),
        (with_account(call, 2, run.instance), 6002),
        (with_account(call, 2, planted(chain, b"\1" + bytes(119_159))), 3000),
    ]
    assert [chain.send(bad_call).result for bad_call, _ in cases] == [number for _, number in cases]


def test_free_coordinator(chain, training):
    call = training.free_coordinator(spill=chain.wallet())
    assert chain.send(with_account(call, 1, training.address)).result == 3011
    assert chain.send(with_account(call, 1, flags="")).result == 2000
    assert chain.send(with_account(call, INSTANCE, flags="")).result == 2000
    assert chain.send(call).result == 6009


def test_join_run_needs_this_runs_authorization(chain, training):
    call = training.join_run(chain.wallet())
    authorization = chain.data(training.authorization)
    cases = [
        (with_account(call, 1, chain.signer()), 3012),
        (with_account(call, 1, planted(chain, authorization)), 3007),
        (with_account(call, 1, planted(chain, authorization[:-1], AUTHORIZER)), 3003),
        (with_account(call, 1, Run(chain, b"other").authorization), 2003),
        (with_account(call, 0, chain.wallet()), 6008),
    ]
    assert [chain.send(bad_call).result for bad_call, _ in cases] == [number for _, number in cases]


def test_an_account_of_another_version_can_only_be_freed(chain, run):
    chain.do(run.init_coordinator())
    run.overwrite(version=2)
    assert chain.send(run.update()).result == 2003
    assert chain.send(run.free_coordinator(spill=run.owner)).result == OK


def test_extra_accounts_are_ignored_however_many_and_however_repeated(chain, run):
    odd_sized = [meta(planted(chain, bytes(size))) for size in range(1, 15)]
    call = run.init_coordinator()
    chain.do(with_accounts(call, [*call.accounts, *call.accounts, *odd_sized, *odd_sized]))
    assert run["version"] == 1


@pytest.mark.parametrize("name", ["coordinator", "authorizer"])
def test_a_program_runs_only_at_its_own_address(chain, name):
    elsewhere = Pubkey.new_unique()
    chain.svm.add_program_from_file(elsewhere, program_path(name))
    assert chain.send(Instruction(elsewhere, b"", [])).result == 4100


def test_the_log_is_in_anchors_format(chain, run):
    chain.do(run.init_coordinator())
    assert chain.send(run.tick()).logs[1:3] == [
        "Program log: Instruction: Tick",
        "Program log: AnchorError occurred. Error Code: CoordinatorErrorHalted. Error Number: 6015. "
        "Error Message: The run is paused, finished or not yet started.",
    ]
    assert chain.send(with_account(run.set_paused(True), 0, flags="")).logs[1:3] == [
        "Program log: Instruction: SetPaused",
        "Program log: AnchorError caused by account: authority. Error Code: AccountNotSigner. "
        "Error Number: 3010. Error Message: The account must sign.",
    ]

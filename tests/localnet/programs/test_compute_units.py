"""The most expensive paths with 256 clients fit the default budget. Run with `-s` to see the figures."""

from tests.localnet.programs.harness import COMPUTE_LIMIT
from tests.localnet.programs.runs import Run, bloom, config, hub, model

LAST = 255  # the client that every search of a list finds last


def nearly_containing(client):
    """A filter that only its last key rules the client out of, so that all eight are hashed."""
    return bloom(client)[:64] + bloom(client, keys=[0, 1, 2, 3, 4, 5, 6, 6])[64:]


def elected(run):
    return [index for index in range(run["clients"]) if run.position(b"witness", index) < 32]


def test_every_instruction_fits_the_default_budget(chain):
    units = {}
    spare = Run(chain, b"spare")
    units["init_coordinator"] = chain.do(spare.init_coordinator())
    units["update"] = chain.do(spare.update(bytes(360), config(), model()))
    units["update_client_version"] = chain.do(spare.update_client_version(b"v" * 96))
    units["free_coordinator"] = chain.do(spare.free_coordinator(spare.owner))

    run = Run(chain).start(clients=256)
    units["set_future_epoch_rates"] = chain.do(run.set_future_epoch_rates(256_000))
    units["join_run, beginning an epoch"] = run.advance(run.join_run(run.clients[LAST]))
    for index in range(31):
        chain.do(run.warmup_witness(index))
    units["warmup_witness, the 32nd"] = chain.do(run.warmup_witness(LAST))
    assert run.state == "Train"

    def witness_round(missing):
        """The 32nd witness arrives just as the round's time is up, and so also pays for ending it."""
        *early, late = (run.witness(index, nearly_containing(run.clients[missing])) for index in elected(run))
        for call in early:
            chain.do(call)
        run.advance()
        return run.advance(late)

    units["witness, the 32nd, ending a round"] = witness_round(LAST)
    witness_round(LAST - 1)
    witness_round(LAST - 1)
    assert run.state == "Cooldown"
    units["checkpoint"] = chain.do(run.checkpoint(hub(b"org/trained")))
    units["health_check, ending an epoch and paying 255"] = run.advance(run.health_check(LAST - 1))
    assert (run.state, run["clients"], run["first_client_earned"]) == ("Waiting", 255, 256_000 // 255)

    for client in run.clients:
        chain.do(run.join_run(client))
    units["health_check, beginning an epoch"] = run.advance(run.health_check(LAST - 2))
    assert (run.state, run["clients"]) == ("Warmup", 256)

    for _ in range(3):
        run.advance()
    assert run.state == "Cooldown"  # nobody witnessed, so everyone is withdrawn
    units["tick, removing all 256"] = run.advance()
    assert run["exited_clients"] == 256
    units["tick, with nothing due"] = chain.do(run.tick())
    for client in run.clients:
        chain.do(run.join_run(client))
    run.advance()
    units["set_paused, withdrawing all 256"] = chain.do(run.set_paused(True))

    print()
    for name, outcome in units.items():
        print(f"{outcome.compute_units:>7,}  {name}")
    # With a margin, since no one path here meets the most expensive case of every part.
    assert max(outcome.compute_units for outcome in units.values()) < COMPUTE_LIMIT * 0.75

"""The pure algorithms against answers from upstream's own code."""

import itertools
import random
import struct
from dataclasses import replace

import pytest

from chain_client.protocol import model
from chain_client.protocol.assignment import assign, batch_size, data_index_for_step, draws, shuffled, split
from chain_client.protocol.bloom import Bloom, holders
from chain_client.protocol.committee import Selection, quorum, shuffled_position
from chain_client.protocol.lr_schedule import scheduled_rate
from chain_client.protocol.state import Round
from chain_client.protocol.witness import elect, health_score, merkle_levels, merkle_root
from tests import conformance
from tests.protocol import states

SCHEDULES = {schedule.variant: schedule for schedule in model.LearningRateSchedule.__args__}


def vectors(file, table):
    return conformance.load(f"coordinator/{file}.json")[table]


def blooms(plain):
    return [Bloom(tuple(bloom["keys"]), tuple(bloom["bits"])) for bloom in plain]


def ramp(case):
    return replace(
        states.CONFIG,
        global_batch_size_start=case["start"],
        global_batch_size_end=case["end"],
        global_batch_size_warmup_tokens=case["warmup_tokens"],
        total_steps=case.get("total_steps", 1),
    )


def triples(batches):
    return [[*batch, index] for index, batch in batches.items()]


def test_swap_or_not():
    for case in vectors("shuffle", "swap_or_not"):
        seed = bytes.fromhex(case["seed"])
        assert [shuffled_position(i, case["count"], seed) for i in case["indices"]] == case["shuffled"]


def test_the_generator_and_its_shuffle():
    for case in vectors("shuffle", "lcg"):
        assert list(itertools.islice(draws(case["seed"]), 8)) == case["outputs"]
    for case in vectors("shuffle", "fisher_yates"):
        assert shuffled(range(case["count"]), case["seed"]) == case["result"]


def test_committees_and_witnesses():
    for case in vectors("committee", "cases"):
        names = "total_nodes", "random_seed", "witness_nodes", "verification_percent", "tie_breaker_nodes"
        if "error" in case:
            with pytest.raises(ValueError, match="invalid committee"):
                Selection(*map(case.get, names))
            continue
        selection, indices = Selection(*map(case.get, names)), range(case["total_nodes"])
        proofs = [selection.witness_proof(i) for i in indices]
        assert [selection.committee_position(i) for i in indices] == case["committee_position"]
        assert [selection.committee(i) for i in indices] == case["committee"]
        assert [proof.position for proof in proofs] == case["witness_position"]
        assert [proof.witness for proof in proofs] == case["is_witness"]


def test_quorum():
    for case in vectors("committee", "quorum"):
        assert [quorum(case["witness_nodes"], k) for k in case["submitted"]] == case["quorum"]


def test_assignment():
    for case in vectors("assignment", "cases"):
        state = states.changed(
            states.waiting(0), coordinator={"config": ramp(case)}, llm={"max_seq_len": case["max_seq_len"]}
        )
        round = Round((), case["data_index"], case["random_seed"], 0, case["clients"], 0)
        assert triples(assign(state.coordinator, round)) == case["assignments"]


def test_assignments_in_the_traces():
    checked = 0
    for trace in sorted(conformance.path("coordinator/traces").iterdir()):
        for step in conformance.load(f"coordinator/traces/{trace.name}")["steps"]:
            if expected := step.get("assignments"):
                state, samples = step["state"], expected[-1][1] - expected[0][0] + 1
                batches = split(range(state["clients"]), state["random_seed"], state["data_index"], samples)
                assert triples(batches) == expected
                checked += 1
    assert checked > 50


def test_the_batch_ramp():
    for case in vectors("assignment", "ramp"):
        assert batch_size(ramp(case), case["tokens"]) == case["batch_size"]
    for case in vectors("assignment", "data_index_for_step"):
        found = [data_index_for_step(ramp(case), case["max_seq_len"], step) for step in case["steps"]]
        assert found == case["data_index"]


def test_a_half_rounds_as_the_chains_doubles_do():
    assert batch_size(ramp({"start": 1, "end": 24, "warmup_tokens": 46}), 13) == 7  # exactly, 7.5
    assert batch_size(ramp({"start": 2, "end": 3, "warmup_tokens": 2}), 1) == 3


def test_bloom_filters():
    for case in vectors("bloom", "cases"):
        bloom = Bloom.of(map(bytes.fromhex, case["items"]), tuple(case["keys"]))
        assert struct.pack("<24Q", *bloom.keys, *bloom.bits).hex() == case["bytes"]
        assert [bytes.fromhex(probe) in bloom for probe in case["probes"]] == case["contains"]


def test_asking_many_filters_at_once_agrees_with_asking_each():
    source = random.Random(0)
    items = [source.randbytes(32) for _ in range(300)]
    filters = [
        Bloom.of(source.sample(items, 200), tuple(source.getrandbits(64) for _ in range(8)))
        for _ in range(32)
    ]
    assert holders(filters, items) == [sum((item in f) << n for n, f in enumerate(filters)) for item in items]


def test_consensus_and_health_scores():
    for case in vectors("bloom", "consensus"):
        commitments = [bytes.fromhex(item) for item in case["data_hashes"]]
        assert (
            elect(holders(blooms(case["broadcast_blooms"]), commitments), case["quorum"]) == case["selected"]
        )
    for case in vectors("bloom", "health_score"):
        assert (
            health_score(blooms(case["participant_blooms"]), bytes.fromhex(case["signer"])) == case["score"]
        )


def test_merkle_roots_and_paths():
    for case in vectors("merkle", "cases"):
        items = [bytes.fromhex(item) for item in case["items"]]
        assert merkle_root(items).hex() == (case["root"] or "00" * 32)
        levels = merkle_levels(items)
        for proof in case["proofs"]:
            parents = [level[proof["index"] >> up].hex() for up, level in enumerate(levels) if up]
            assert parents == [entry["parent"] for entry in proof["path"]]


def test_the_roots_in_upstreams_announcements():
    finished = [
        case for case in conformance.load("training/messages.json")["gossip"] if "merkle_root" in case
    ]
    assert finished
    for case in finished:
        assert (
            merkle_root([bytes.fromhex(leaf) for leaf in case["merkle_leaves"]]).hex() == case["merkle_root"]
        )


def test_learning_rates():
    for case in vectors("lr", "cases"):
        ((name, fields),) = case["schedule"].items()
        rates = [scheduled_rate(SCHEDULES[name](**fields), step) for step in case["steps"]]
        exact = name in ("Constant", "Linear")
        assert rates == (case["lr"] if exact else pytest.approx(case["lr"], rel=1e-12, abs=0))

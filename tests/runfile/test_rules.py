"""The rule checks against the coordinator program itself."""

import copy
import random
from collections import Counter

from chain_client.chain.errors import ProgramError
from chain_client.chain.programs.coordinator.run import PROGRAM
from chain_client.chain.rpc.connection import Connection
from chain_client.chain.rpc.endpoint import Endpoint
from chain_client.protocol.tagged_enum import to_plain
from chain_client.runfile.rules import broken_rules
from tests.chain.support import SAMPLE, funded, new_run

VALID = {"config": to_plain(SAMPLE.config), "model": to_plain(SAMPLE.model)}
CROWDED = {"init_min_clients": 256, "min_clients": 33}
NUMBERS = (0, 1, 2, 3, 8, 9, 16, 17, 32, 33, 59, 60, 61, 255, 256, 257, 599, 600)


def http(location):
    return {"Http": {"location": location, "token_size_in_bytes": "TwoBytes", "shuffle": "DontShuffle"}}


def model_changes():
    yield from ({"checkpoint": "Ephemeral"}, {"optimizer": "Dummy"}, {"data_location": "Dummy"})
    yield from ({"max_seq_len": length} for length in (0, 1))
    yield from ({"cold_start_warmup_steps": steps} for steps in (1, 18, 19))
    for text in ("", "x"):
        for kind in ("Dummy", "Hub", "P2P"):
            yield {"checkpoint": {kind: {"repo_id": text, "revision": ""}}}
        for kind in ("Gcs", "P2PGcs"):
            yield {"checkpoint": {kind: {"bucket": text, "prefix": None}}}
        for kind in ("Server", "Local", "WeightedHttp", "Preprocessed"):
            yield {"data_location": {kind: text}}
        yield {"data_location": http({"SingleUrl": text})}
        yield {"data_location": http({"Gcp": {"bucket_name": text, "filter_directory": ""}})}
        for count in (0, 1):
            files = {"url_template": text, "start_index": 0, "n_left_pad_zeros": 0, "num_files": count}
            yield {"data_location": http({"NumberedFiles": files})}


def changes():
    """Each rule alone at its edge, then seeded mixtures."""
    models = list(model_changes())
    yield from (({}, change) for change in models)
    yield from (({key: 0}, {}) for key in VALID["config"])
    edges = {"warmup_time": 599, "max_round_train_time": 599, "min_clients": 2, "init_min_clients": 256}
    for key, edge in (edges | {"witness_nodes": 2, "global_batch_size_start": 16}).items():
        yield from (({key: value}, {}) for value in (edge, edge + 1))
    yield from ((CROWDED | {"witness_nodes": count}, {}) for count in (32, 33))
    source = random.Random(1)
    for _ in range(120):
        config = {key: source.choice(NUMBERS) for key in source.sample(list(VALID["config"]), 2)}
        for key in config.keys() & {"verification_percent", "waiting_for_members_extra_time"}:
            config[key] %= 256
        yield config, source.choice(models) | {"cold_start_warmup_steps": source.choice((0, 0, 2, 18))}


async def test_the_program_agrees(network):
    verdicts = Counter()
    async with Connection(Endpoint.parse(network.rpc_url)) as connection:
        owner = await funded(connection)
        run = await new_run(owner, start=False)
        accounts = {
            "authority": run.main_authority,
            "coordinator_instance": run.instance_address,
            "coordinator_account": run.account_address,
        }
        for config, llm in changes():
            values = copy.deepcopy(VALID)
            values["config"] |= config
            values["model"]["LLM"] |= llm
            verdict = "accepted"
            try:
                await owner.send(
                    [PROGRAM.instruction("update", accounts, metadata=None, progress=None, **values)]
                )
            except ProgramError as error:
                verdict = error.name
            assert (verdict != "accepted") == any(broken_rules(values)), (config, llm, verdict)
            verdicts[verdict] += 1
    assert verdicts.keys() == {"accepted", "ConfigSanityCheckFailed", "ModelSanityCheckFailed"}
    assert min(verdicts.values()) > 25

"""How long a client waits for its batch, what the data's host sends, and how long an index takes to build.

python -m benchmarks.data [--clients 4] [--latency 0.1] [--apply 0.7] [--samples 10000000]
"""

import argparse
import asyncio
import time
from dataclasses import replace
from statistics import median

from solders.keypair import Keypair

from chain_client.node.access_policy import AccessPolicy
from chain_client.node.training.data_loader import DataLoader
from chain_client.protocol import model
from chain_client.protocol.assignment import split
from tests.protocol import states
from tests.web import Site
from trainer.data.index import MixIndex
from trainer.data.shuffle import sample_order

SEQ_LEN, SHARE, ROUNDS = 2048, 32, 5
SAMPLE_BYTES = 2 * SEQ_LEN
WEIGHTS = [0.5, 0.2, 0.17, 0.1, 0.03]


async def rounds(options, shuffle, prefetch):
    """The median wait once older results are applied, and the samples sent for each one trained on."""

    async def wait(loader, batch):
        if prefetch:
            loader.prefetch(batch)
        await asyncio.sleep(options.apply)
        began = time.monotonic()
        await loader.read(batch)
        return time.monotonic() - began

    step, waits = options.clients * SHARE, []
    with Site() as site:
        url = site.add("tokens.ds", bytes((ROUNDS * step + 1) * SAMPLE_BYTES))
        site.meddle = lambda *_: time.sleep(options.latency)
        location = model.HttpData(model.SingleUrl(url), model.TokenSize.TwoBytes, shuffle)
        loaders = [DataLoader(AccessPolicy(local_chain=True), Keypair()) for _ in range(options.clients)]
        for loader in loaders:
            loader.choose(replace(states.LLM, max_seq_len=SEQ_LEN, data_location=location), 256)
            await loader.length()
        for number in range(ROUNDS):
            batches = split(range(len(loaders)), number, number * step, step)
            waits += await asyncio.gather(*(wait(loaders[owner], batch) for owner, batch in batches.items()))
    return median(waits), site.served(SAMPLE_BYTES).total() / (ROUNDS * step)


def cpu_seconds(work, *arguments):
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--latency", type=float, default=0.1, help="seconds added to each request")
    parser.add_argument("--apply", type=float, default=0.7, help="seconds to apply a round's results")
    parser.add_argument("--samples", type=int, default=10**7, help="in the indexes")
    options = parser.parse_args()

    for shuffle in (model.DontShuffle(), model.Seeded(bytes(32))):
        for prefetch in (False, True):
            wait, traffic = asyncio.run(rounds(options, shuffle, prefetch))
            print(
                f"{shuffle.variant}, prefetch {prefetch}: waits {wait * 1000:.0f} ms, traffic {traffic:.2f}x"
            )
    sizes = [options.samples // len(WEIGHTS)] * len(WEIGHTS)
    print(f"Shuffling a source: {cpu_seconds(sample_order, options.samples, bytes(32)):.1f} s")
    print(f"Mixing {len(WEIGHTS)} sources: {cpu_seconds(MixIndex, WEIGHTS, sizes):.1f} s")
    print(f"Mixing and shuffling them: {cpu_seconds(MixIndex, WEIGHTS, sizes, bytes(32)):.1f} s")


if __name__ == "__main__":
    main()

"""A client in miniature: `drive.py MODEL OUT`, alone or under torchrun."""

import asyncio
import sys
from pathlib import Path

from tests.tiny import random_batch
from trainer.distro.settings import DistroSettings
from trainer.engine import Engine, follow, join_cluster
from trainer.layout import Layout


async def lead(model, out, machines):
    layout, settings = Layout(("cpu",), shards=machines, machines=machines), DistroSettings(4, 16, False)
    async with Engine(layout, settings, 3.0, 32):
        pass  # followers must outlive one engine
    async with Engine(layout, settings, 3.0, 32) as engine:
        await engine.load(model)
        assert "torch" not in sys.modules
        print("loaded", flush=True)
        trained = await engine.train(
            random_batch(3 if machines > 1 else 20_000, 32),
            step=0,
            batch_id=(0, 0),
            trainer_nonce=0,
            lr=1.0,
            lookahead_lr=0.0,
            follows_last_result=False,
        )
        await engine.apply([trained.payload], 0.01)
        await engine.save(out)
        (out / "payload").write_bytes(trained.payload)
        (out / "loss").write_text(str(trained.loss))


if __name__ == "__main__":
    cluster = join_cluster()
    if cluster and not cluster.leads:
        follow(cluster)
    else:
        asyncio.run(lead(Path(sys.argv[1]), Path(sys.argv[2]), cluster.machines if cluster else 1))

"""What a seed stands for: a run's settings, and what goes wrong when."""

import random
from dataclasses import dataclass
from enum import StrEnum

WARMUP_SECONDS, ROUND_SECONDS = 8, 6


class Trouble(StrEnum):
    CRASH = "crash"  # killed, and started again at the end with the same disk
    PARTITION = "partition"  # these reach each other and the chain, and no other peer
    BAD_LINKS = "bad links"  # their messages to and from peers are lost, delayed and reordered
    BLACKOUT = "blackout"  # no RPC
    BAD_RPC = "bad RPC"  # updates and transactions are lost, delayed and reordered
    LATE_WITNESS = "late witness"  # their witnesses take about a round to land
    SLOW = "slow"  # loading, training and saving
    EQUIVOCATION = "equivocation"  # two results for each batch, each shown to half of the peers
    PAUSE = "pause"  # the owner pauses, may change the batch size, and resumes


@dataclass(frozen=True)
class Fault:
    kind: Trouble
    start: float
    end: float
    clients: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    clients: int
    config: dict
    cold_start_steps: int
    faults: tuple[Fault, ...]

    @classmethod
    def of(cls, seed):
        source = random.Random(seed)
        clients = source.choices([1, 2, 3, 4, 5, 6, 8, 16, 32], [80, 240, 330, 190, 80, 40, 25, 9, 6])[0]
        least = source.randint(1, clients)
        batch = clients * source.choice([1, 1, 3])
        config = {
            "warmup_time": WARMUP_SECONDS,
            "cooldown_time": 3,
            "max_round_train_time": ROUND_SECONDS,
            "round_witness_time": 2,
            "warmup_tokens": source.choice([0, 0, 64 * 10 * batch]),
            "epoch_time": source.choice([14, 14, 20, 20, 30, 75]) if clients < 8 else 14,
            "total_steps": source.choice([1000] * 5 + [source.randint(4, 16)]),
            "init_min_clients": source.randint(least, clients),
            "min_clients": least,
            "witness_nodes": source.choice([0, source.randint(1, least)]),
            "batch_size_start": source.randint(1, batch),
            "batch_size_end": batch,
            "extra_time": 2,
        }
        # One schedule in eight has nothing else wrong, so that nothing excuses a split.
        only_lies = clients > 2 and source.random() < 1 / 8
        kinds = [Trouble.CRASH, *Trouble]
        faults = []
        for kind in [Trouble.EQUIVOCATION] if only_lies else source.choices(kinds, k=source.randint(1, 5)):
            start = source.uniform(0, 35)
            victims = source.sample(range(clients), source.choice([1, source.randint(1, clients)]))
            end = start + source.choice([2, 8, 20, 45]) * source.uniform(0.5, 1.5)
            if kind is Trouble.EQUIVOCATION:
                victims, end = [seed % clients], start + 40
            faults.append(Fault(kind, round(start, 2), round(end, 2), tuple(sorted(victims))))
        return cls(clients, config, int(only_lies or source.random() < 1 / 4), tuple(faults))

    @property
    def calm_from(self):
        return max((fault.end for fault in self.faults), default=0)

    def afflicted(self, kind, client, moment):
        return any(f.kind is kind and f.start <= moment < f.end and client in f.clients for f in self.faults)

    def is_disturbed(self, start, end):
        """Whether anything but lies and pauses was wrong at some time between the two."""
        mild = (Trouble.EQUIVOCATION, Trouble.PAUSE)
        return any(f.kind not in mild and f.start <= end and start <= f.end for f in self.faults)

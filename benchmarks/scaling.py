"""What a round costs one client as the run grows, and as it goes on. Every client is a `train` process.

python -m benchmarks.scaling clients [4 8 16 32]    # 32 need 14 GB of memory
python -m benchmarks.scaling rounds [1000]
"""

import argparse
from statistics import fmean

from benchmarks.runs import cpu_seconds, processes, testbed
from tests.e2e.harness import PATIENT

MIB = 1 << 20
SETTLED_STEP, MEASURED_ROUNDS = 4, 10
SAMPLES = 2  # for each client, so that its own training stays the same


def start(run, clients, steps, **keys):
    sizes = dict.fromkeys(("global_batch_size_start", "global_batch_size_end"), SAMPLES * clients)
    run.create_run(clients, steps, **sizes, **PATIENT, **keys)
    return [run.client().start() for _ in range(clients)]


def with_clients(counts):
    print("clients   CPU ms a round: node, worker   MiB resident: node, worker")
    for count in counts:
        with testbed(speed=20) as run:
            clients = start(run, count, 100)
            clients[0].wait_for("Trained", step=SETTLED_STEP)
            nodes, workers = zip(*map(processes, clients), strict=True)
            before = [fmean(map(cpu_seconds, group)) for group in (nodes, workers)]
            clients[0].wait_for("Trained", step=SETTLED_STEP + MEASURED_ROUNDS)
            after = [fmean(map(cpu_seconds, group)) for group in (nodes, workers)]
            times = [(end - began) / MEASURED_ROUNDS * 1e3 for began, end in zip(before, after, strict=True)]
            sizes = [
                fmean(process.memory_info().rss for process in group) / MIB for group in (nodes, workers)
            ]
            assert {event["results"] for event in clients[0].events("Applied")} == {count}
            print(f"{count:7}{times[0]:23.0f}{times[1]:8.0f}{sizes[0]:21.0f}{sizes[1]:8.0f}", flush=True)


def over_rounds(rounds):
    print("round   epoch   MiB resident: node, worker")
    with testbed(speed=100) as run:
        limits = {"epoch_time": 1001, "warmup_time": 1000, "max_round_train_time": 1000}
        run.create_run(2, rounds + 100, global_batch_size_start=4, global_batch_size_end=4, **limits)
        client, _ = (run.client().start() for _ in range(2))
        for step in range(rounds // 10, rounds + 1, rounds // 10):
            epoch = client.wait_for("PhaseChanged", step=step)["epoch"]
            node, worker = (process.memory_info().rss / MIB for process in processes(client))
            print(f"{step:5}{epoch:8}{node:21.1f}{worker:8.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vary", choices=["clients", "rounds"])
    parser.add_argument("numbers", type=int, nargs="*")
    options = parser.parse_args()
    if options.vary == "clients":
        with_clients(options.numbers or [4, 8, 16, 32])
    else:
        over_rounds(*options.numbers or [1000])

"""One client's use of its RPC, in rounds of 30 seconds with 32 witnesses. Every client is a `train` process.

python -m benchmarks.rpc_traffic [--clients 32] [--rounds 3]    # 32 need 14 GB of memory
"""

import argparse

from benchmarks.runs import moment, testbed
from tests.e2e.harness import PATIENT
from tests.e2e.proxy import Proxy

ROUND_SECONDS, TRAINING_SECONDS = 30, 12  # 32 clients take 12 s on two cores; the chain adds the rest
FIRST_STEP = 2
# Loopback by another name, so that the client paces itself as it does for a public RPC.
HOST = "127.1"


def busiest(traffic, seconds, column):
    return max(
        sum(row[column] for row in traffic if start <= row[0] < start + seconds) for start, *_ in traffic
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with testbed(speed=1) as run, Proxy(run.network.rpc_url) as proxy:
        sizes = dict.fromkeys(("global_batch_size_start", "global_batch_size_end"), options.clients)
        run.create_run(
            options.clients, 100, round_witness_time=ROUND_SECONDS - TRAINING_SECONDS, **sizes, **PATIENT
        )
        rpc, ws_rpc = (url.replace("127.0.0.1", HOST) for url in (proxy.url, proxy.ws_url))
        local_peers = ["--iroh-relay", "disabled", "--iroh-discovery", "local", "--bind-p2p-interface", "lo*"]
        watched = run.client().start("--ws-rpc", ws_rpc, "--allow-path", run.folder, *local_peers, rpc=rpc)
        for _ in range(options.clients - 1):
            run.client().start()
        began, ended = (
            moment(watched.wait_for("PhaseChanged", run_state="RoundTrain", step=step))
            for step in (FIRST_STEP, FIRST_STEP + options.rounds)
        )
        landed = [event["step"] for event in watched.events("Witnessed")]

    traffic = [row for row in proxy.traffic if began <= row[0] < ended]
    requests = sum(row[2] for row in traffic)
    print(f"Rounds of {(ended - began) / options.rounds:.1f} s; witnesses landed in steps {landed}")
    print(f"Requests in 10 s: mean {requests / (ended - began) * 10:.1f}, most {busiest(traffic, 10, 2)}")
    print(f"Data in 30 s, both ways: {busiest(traffic, 30, 1) / 1e6:.2f} MB at most")


if __name__ == "__main__":
    main()

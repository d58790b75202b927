"""200 MB from a peer in another process, beside plain TCP, while the event loop's delay is watched.

python -m benchmarks.transfer
"""

import asyncio
import multiprocessing
import os
import time
from statistics import median

from chain_client.concurrency import background
from chain_client.swarm.files import PIECE_SIZE
from chain_client.swarm.messages import GetPiece
from tests.swarm.support import listening

SIZE = 200 * 10**6
PIECES = -(-SIZE // PIECE_SIZE)
AT_ONCE = 8  # as `train` fetches a model
REPEATS = 5


async def watch_loop(delays):
    while True:
        before = time.perf_counter()
        await asyncio.sleep(0.005)
        delays.append(time.perf_counter() - before - 0.005)


async def serve(pipe):
    data, delays = os.urandom(SIZE), []

    def piece(number):
        return data[number * PIECE_SIZE : (number + 1) * PIECE_SIZE]

    async def answer(peer, request):
        return piece(request.piece)

    async def send(reader, writer):
        for number in range(PIECES):
            writer.write(piece(number))
            await writer.drain()
        writer.close()

    tcp = await asyncio.start_server(send, "127.0.0.1", 0)
    async with tcp, listening(answer, given={}) as listener, background(watch_loop(delays)):
        pipe.send((listener.key, listener.address, tcp.sockets[0].getsockname()[1]))
        await asyncio.to_thread(pipe.recv)
        pipe.send(max(delays))


def run_server(pipe):
    asyncio.run(serve(pipe))


async def over_tcp(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
    size = 0
    while block := await reader.read(1 << 20):
        size += len(block)
    writer.close()
    return size


async def over_iroh(peers, key):
    numbers = iter(range(PIECES))

    async def fetch():
        return sum([len(await peers.ask(key, GetPiece(bytes(32), 0, n), PIECE_SIZE)) for n in numbers])

    return sum(await asyncio.gather(*(fetch() for _ in range(AT_ONCE))))


async def measure(pipe):
    key, address, port = pipe.recv()
    rates, delays = {"plain TCP": [], "iroh": []}, []
    async with listening(given={key: address}) as client, background(watch_loop(delays)):
        for _ in range(REPEATS):
            for name, transfer in (("plain TCP", over_tcp(port)), ("iroh", over_iroh(client.peers, key))):
                began = time.perf_counter()
                assert await transfer == SIZE
                rates[name].append(SIZE / 1e6 / (time.perf_counter() - began))
    pipe.send("done")
    for name, measured in rates.items():
        print(f"{name:<10}{median(measured):6.0f} MB/s (from {min(measured):.0f} to {max(measured):.0f})")
    print(f"iroh reaches {median(rates['iroh']) / median(rates['plain TCP']):.2f} of TCP's speed.")
    print(f"Longest loop delay: {max(delays) * 1e3:.0f} ms receiving, {pipe.recv() * 1e3:.0f} ms sending.")


if __name__ == "__main__":
    near, far = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=run_server, args=(far,), daemon=True)
    server.start()
    asyncio.run(measure(near))
    server.join()

"""A worker process: `python -m trainer.engine.worker.main CHANNEL [STORE]`, both file descriptors.

Threads watch the channel and the parent throughout, so a cancellation or a death is noticed in mid-step.
"""

import gc
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue

from trainer.engine import messages
from trainer.engine.messages import Message
from trainer.errors import TrainerError

# Allocators outside torch's CUDA cache raise plain RuntimeErrors.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")


class Inbox:
    def __init__(self) -> None:
        self.commands: SimpleQueue[Message] = SimpleQueue()
        self.cancelled = threading.Event()
        self.interrupt: Callable[[], None] = lambda: None

    def listen(self, channel: socket.socket) -> None:
        try:
            stream = channel.makefile("rb")
            while True:
                self._deliver(messages.read(stream))
        finally:
            os._exit(1)

    def _deliver(self, message: Message) -> None:
        if message.kind == "cancel":
            self.cancelled.set()
        elif message.kind == "interrupt":
            self.cancelled.set()
            self.interrupt()
        else:
            self.cancelled.clear()
            self.commands.put(message)


def answer(perform: Callable[[Message], Message], command: Message) -> Message:
    try:
        return perform(command)
    except TrainerError as error:
        return Message("refused", {"error": str(error)})
    except Exception as error:  # noqa: BLE001 - the parent reports it, and decides what follows
        traceback.print_exc()
        text = " ".join(str(error).split())
        if isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
            advice = "free some, or use more or larger devices"
            return Message("out_of_memory", {"error": f"a training worker ran out of memory: {advice}"})
        return Message("failed", {"error": f"{type(error).__name__}: {text!r:.400}"})


def die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    descriptor, *store = map(int, sys.argv[1:])
    channel = socket.socket(fileno=descriptor)
    inbox = Inbox()
    threading.Thread(target=inbox.listen, args=(channel,), daemon=True).start()
    threading.Thread(target=die_with_parent, daemon=True).start()

    gc.disable()  # the imports make a million objects that never die
    from trainer.engine.worker.handlers import Commands

    gc.freeze()
    gc.enable()
    commands = Commands(inbox.cancelled, store[0] if store else None)
    inbox.interrupt = commands.interrupt
    while True:
        for frame in answer(commands.perform, inbox.commands.get()).frames():
            channel.sendall(frame)


if __name__ == "__main__":
    main()

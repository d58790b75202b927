"""Slots, block height, chain time and recent blockhashes.

Speed scales the timestamp and nothing that a client has to race against:

- Block height grows every 400 ms of real time, so a blockhash lives for a real minute at any speed.
- Slots last 400 ms too, but shorten to as little as 50 ms to keep a fast clock's steps small.
- Each transaction gets an extra slot to itself. So a slot number names one state, as it does on a
  validator, although nobody waits for the slot to end.
"""

import os
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from solders.clock import Clock
from solders.hash import Hash

from localnet import limits

BLOCK_SECONDS = 0.4
SHORTEST_SLOT_SECONDS = 0.05
SLOTS_PER_EPOCH = 432_000
_SLOT_HASHES = 512


@dataclass(slots=True)
class _RecentBlockhash:
    last_valid_height: int
    # Kept here, not in the history: a message can be replayed for just as long as its blockhash lives.
    messages: set[Hash] = field(default_factory=set)


class Timeline:
    def __init__(self, speed: float, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.genesis_hash = Hash(os.urandom(32))
        self.slot_seconds = min(BLOCK_SECONDS, max(SHORTEST_SLOT_SECONDS, 1 / speed))
        self.slot = 0
        self.height = 0
        self.blockhash = self.genesis_hash
        self.slot_hashes: deque[tuple[int, Hash]] = deque(maxlen=_SLOT_HASHES)
        self._speed = speed
        self._monotonic = monotonic
        self._started = monotonic()
        self._genesis_time = time.time()
        self.timestamp = self._epoch_start = int(self._genesis_time)
        self._ticks = 0
        self._times: deque[tuple[int, int]] = deque([(0, self.timestamp)], maxlen=limits.BLOCKHASHES)
        self._recent = OrderedDict({self.blockhash: _RecentBlockhash(limits.BLOCKHASH_LIFETIME)})

    @property
    def epoch(self) -> int:
        return self.slot // SLOTS_PER_EPOCH

    def clock(self) -> Clock:
        return Clock(self.slot, self._epoch_start, self.epoch, self.epoch + 1, self.timestamp)

    def seconds_to_next_slot(self) -> float:
        return self._started + (self._ticks + 1) * self.slot_seconds - self._monotonic()

    def advance(self) -> None:
        """Open a new slot, skipping those whose time passed while the process was busy."""
        elapsed = self._monotonic() - self._started
        ticks = int(elapsed / self.slot_seconds)
        epoch = self.epoch
        self.slot_hashes.appendleft((self.slot, self.blockhash))
        self.slot += max(1, ticks - self._ticks)
        self._ticks = ticks
        self.height = int(elapsed / BLOCK_SECONDS)
        self.timestamp = int(self._genesis_time + elapsed * self._speed)
        if self.epoch != epoch:
            self._epoch_start = self.timestamp
        self._times.append((self.slot, self.timestamp))
        self.blockhash = Hash.hash(bytes(self.blockhash))
        self._recent[self.blockhash] = _RecentBlockhash(self.height + limits.BLOCKHASH_LIFETIME)
        while (
            len(self._recent) > limits.BLOCKHASHES
            or next(iter(self._recent.values())).last_valid_height < self.height
        ):
            self._recent.popitem(last=False)

    def time_of(self, slot: int) -> int | None:
        """A slot's timestamp, or None if it is still to come or forgotten."""
        if slot > self.slot:
            return None
        return next((timestamp for opened, timestamp in reversed(self._times) if opened <= slot), None)

    def is_recent(self, blockhash: Hash) -> bool:
        return blockhash in self._recent

    def has_processed(self, blockhash: Hash, message: Hash) -> bool:
        return message in self._recent[blockhash].messages

    def mark_processed(self, blockhash: Hash, message: Hash) -> None:
        self._recent[blockhash].messages.add(message)

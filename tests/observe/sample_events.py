"""Events as a node reports them, with round numbers."""

from dataclasses import replace

from chain_client.node import events
from chain_client.observe.client_status import ClientStatus
from chain_client.observe.log import TextLog

WALLET = "H7NfUsQcJ9tPz5mXw2dYkAeB3rLvG6hTnC4sEo1i8tUK"
PEER = "9xQeWvG816bUx9EPjHmaT23yvVM2ZWbrrpZb9PusVFin"
STARTED = events.Started("tiny", "http://127.0.0.1:8899", WALLET, "1 SOL", "/models")
# Markup, an emoji code, a window title, a cleared screen, a colour, a newline and right-to-left text.
HOSTILE = "[blink]a[/x]:smile:\x1b]0;t\x07\x1b[2J\x9b31m\n\u202e<b>"
HOSTILE_AS_TEXT = r"[blink]a[/x]:smile:\x1b]0;t\x07\x1b[2J\x9b31m\n\u202e<b>"


def phase(run_state="RoundTrain", step=1, **changes):
    usual = events.PhaseChanged(
        run_state=run_state,
        epoch=3,
        step=step,
        clients=2,
        pending=1,
        needed=2,
        total_steps=1001,
        role="witness",
        total_tokens=2000 * (step - 1),
        batch_tokens=2000,
        seconds_left=90.0,
        seconds_in_all=120.0,
    )
    return replace(usual, **changes)


def trained(step, loss=2.5):
    return events.Trained(step, 32 * step, 32 * step + 15, loss, 1000, 0.5, 0.4, 4, 9000, 0.004)


def rounds(steps):
    """Pairs of a time and an event. A round takes two seconds, and the last has just begun."""
    yield 0, STARTED
    yield 0, events.Described("Small talk", "A model that chats", "hub org/model")
    yield 0, events.Planned("1 worker on cpu: about 0.5 s a round", ())
    yield 0, events.PeersChanged((PEER,))
    for step in range(1, steps + 1):
        yield 2 * step, phase(step=step)
        if step > 2:
            yield 2 * step + 0.25, events.Applied(step - 2, 2, (), 0.25)
        yield 2 * step + 0.75, trained(step, 2 + 1 / step)
        yield 2 * step + 1, events.Received(step, PEER, 1000, 9000, 0.01)
        yield 2 * step + 1, events.Witnessed(step)
        yield 2 * step + 1, phase("RoundWitness", step)
    yield 2 * steps + 2, phase(step=steps + 1)
    yield 2 * steps + 2, events.Earned(1500, 0)
    yield 2 * steps + 2, events.BalanceRead(999_750_000, 250_000)


def sample_events(steps):
    return [event for _, event in rounds(steps)]


def status_after(steps, *more):
    """The client's status after those rounds and then `more`, and the time."""
    status = ClientStatus()
    for now, event in rounds(steps):
        status = status.after(event, now)
    for event in more:
        status = status.after(event, now)
    return status, now


def log_line(event):
    """The event's line in the text log, without its time."""
    lines = []
    TextLog(lines.append, with_time=False)(event)
    return lines[0]

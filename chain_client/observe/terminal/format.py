"""The picture's figures, as a person would say them."""

from chain_client.chain.funds import format_sol
from chain_client.observe.client_status import ClientStatus
from chain_client.protocol.state import RunState

_PHASES = {
    RunState.Uninitialized: "Not started",
    RunState.WaitingForMembers: "Waiting for members",
    RunState.Warmup: "Warming up",
    RunState.RoundTrain: "Training",
    RunState.RoundWitness: "Witnessing",
    RunState.Cooldown: "Cooling down",
    RunState.Finished: "Finished",
    RunState.Paused: "Paused",
}
_ROLES = {
    "outside": "not in this epoch",
    "joined": "joined the next epoch",
    "member": "in this epoch",
    "trainer": "you train this round",
    "witness": "you train and witness",
}


def situation(picture: ClientStatus) -> tuple[str, str]:
    """The run's phase, and this client's place in it."""
    phase = picture.phase
    if phase is None:
        return "Starting", "making a plan" if picture.started else "looking for the run"
    match state := RunState(phase.run_state):
        case RunState.WaitingForMembers:
            place = f"{phase.pending} of {phase.needed} joined" + ", you too" * (phase.role == "joined")
        case RunState.Paused:
            place = "until its owner resumes it"
        case RunState.Finished:
            place = "sharing the final model"
        case RunState.Cooldown:
            place = "the members save the model"
        case _:
            place = _ROLES[phase.role]
    if state.in_round and not picture.is_training:
        return "Others are training", place
    return _PHASES[state], place


def farewell(picture: ClientStatus) -> list[str]:
    if not picture.results_published:
        return []
    parts = [f"trained {counted(picture.results_published, 'round')}"]
    parts += [f"{counted(picture.earned.points, 'point')} earned in this run"] if picture.earned else []
    parts += [f"{format_sol(picture.balance.spent)} in fees"] if picture.balance else []
    return [", ".join(parts)]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    whole = round(seconds)
    if whole < 60:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60:02} s"
    return f"{whole // 3600} h {whole // 60 % 60:02} min" if whole < 48 * 3600 else f"{whole // 86400:,} days"


def timing(seconds: float) -> str:
    """Finer than `duration`, for the parts of a round."""
    return f"{1000 * seconds:.0f} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def scaled(number: float, unit: str = "") -> str:
    """Three figures: 950, 12.3k, or with a unit, 4.20 MB."""
    prefixes = ["", "k", "M", "G", "T"]
    while number >= 999.5 and len(prefixes) > 1:
        number, prefixes = number / 1000, prefixes[1:]
    digits = 0 if number >= 99.95 or not prefixes[0] else 1 if number >= 9.995 else 2
    return f"{number:.{digits}f}{' ' * bool(unit)}{prefixes[0]}{unit}"


def short(wallet: str) -> str:
    return f"{wallet[:4]}…{wallet[-4:]}"

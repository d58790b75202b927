"""How many transactions a client pays for."""

from chain_client.protocol.state import MAX_WITNESSES, Coordinator, CoordinatorConfig

_DAY = 24 * 3600
_TICKS_BETWEEN_EPOCHS = 2  # out of Cooldown and into Warmup; witnesses end Warmup and RoundTrain


def observed_round_seconds(coordinator: Coordinator) -> float | None:
    """The mean of this epoch so far. It counts Warmup in, so it is too long while rounds are few."""
    epoch = coordinator.epoch_state
    if not coordinator.run_state.in_round or epoch.current_round.height < 2:
        return None
    return (
        max(coordinator.run_state_start_unix_timestamp - epoch.start_timestamp, 1)
        / epoch.current_round.height
    )


def transactions_a_day(config: CoordinatorConfig, clients: int, round_seconds: float) -> float:
    """Witnesses and ticks are shared among the clients. Each pays for its own join and warm-up witness."""
    witnesses = min(config.witness_nodes or MAX_WITNESSES, clients)
    rounds = config.epoch_time / round_seconds + 3  # the one under way at the deadline, and two that drain
    an_epoch = rounds * (witnesses + 1) / clients + 2 + _TICKS_BETWEEN_EPOCHS / clients
    seconds = rounds * round_seconds + config.cooldown_time + config.waiting_for_members_extra_time
    return an_epoch * _DAY / seconds

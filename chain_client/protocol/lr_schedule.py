"""The learning rate of a step."""

import math
import struct

from chain_client.protocol.model import ConstantLR, CosineLR, LearningRateSchedule, LinearLR
from chain_client.protocol.state import Coordinator


def scheduled_rate(schedule: LearningRateSchedule, step: int) -> float:
    """In doubles, grouped as upstream groups them."""
    base, since_warmup = schedule.base_lr, step - schedule.warmup_steps
    if since_warmup < 0:
        return schedule.warmup_init_lr + (base - schedule.warmup_init_lr) * (step / schedule.warmup_steps)
    if isinstance(schedule, ConstantLR):
        return base
    if isinstance(schedule, LinearLR):
        if step >= schedule.total_steps:
            return schedule.final_lr
        length = schedule.total_steps - schedule.warmup_steps
        return base + (schedule.final_lr - base) * (since_warmup / length)
    if isinstance(schedule, CosineLR):  # not clamped: past its end it rises again
        length = schedule.total_steps - schedule.warmup_steps
        return _cosine(base, schedule.final_lr, since_warmup / length)

    middle, final = schedule.cosine_decay_final_lr, schedule.linear_decay_final_lr
    since_stable = since_warmup - schedule.stable_steps
    since_cosine = since_stable - schedule.cosine_decay_steps
    if since_stable < 0:
        return base
    if since_cosine < 0:
        return _cosine(base, middle, since_stable / schedule.cosine_decay_steps)
    if since_cosine < schedule.linear_decay_steps:
        return middle - (middle - final) * (since_cosine / schedule.linear_decay_steps)
    return final


def learning_rate(coordinator: Coordinator, step: int) -> float:
    """The rate that every client uses: rounded to float32, which hides a maths library's last bits."""
    rate = scheduled_rate(coordinator.llm.lr_schedule, step)
    ramp, into_epoch = coordinator.llm.cold_start_warmup_steps, step - coordinator.epoch_state.start_step
    if is_cold_start(coordinator) and 0 <= into_epoch <= ramp:
        rate *= into_epoch / ramp
    return float(struct.unpack("f", struct.pack("f", rate))[0])


def is_cold_start(coordinator: Coordinator) -> bool:
    return coordinator.epoch_state.cold_start_epoch and coordinator.llm.cold_start_warmup_steps > 0


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (0.5 * (1 + math.cos(math.pi * progress)))

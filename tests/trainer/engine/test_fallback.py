"""Saving an accelerator's memory, without one."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from trainer.distro import compress
from trainer.distro.settings import DistroSettings
from trainer.engine import OutOfMemory
from trainer.engine.driver.train_step import leaner
from trainer.engine.worker.optimizer import OptimizerShard
from trainer.layout import Layout


def test_a_card_gives_up_the_cheapest_first():
    layout = Layout(("cuda:0",), micro_batch=5)
    savings = [{"micro_batch": 2}, {"micro_batch": 1}]
    savings += [{name: True} for name in ("activation_checkpointing", "host_state", "host_gradients")]
    for saving in savings:
        layout, before = replace(layout, **saving), layout
        assert leaner(before) == layout
    with pytest.raises(OutOfMemory, match="gradients in host memory: free some, or use more"):
        leaner(layout)


def test_gradients_on_the_host_are_not_uploaded_all_at_once(monkeypatch):
    monkeypatch.setattr(compress, "encode_all", encode_all := Mock(return_value={}))
    device = torch.device("meta")
    OptimizerShard({"w": (8, 8)}, ["w"], DistroSettings(), device, device).encode(
        {"w": torch.ones(8, 8)}, 1.0, False
    )
    momenta, gradients, _ = encode_all.call_args.args
    assert momenta["w"].is_meta
    assert gradients["w"].is_cpu

"""Many tensors in one tile, and the accelerator's way of working, which these tests run on the CPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.trainer.distro import single
from trainer import Distro
from trainer.distro import compress, tiles
from trainer.distro.aggregate import apply_all
from trainer.distro.chunking import Chunking
from trainer.distro.compress import top_k
from trainer.distro.settings import DistroSettings
from trainer.errors import TrainerError

LAYER = [(48, 32), (16, 32), (32, 48), (2, 16, 32), (32,), (17, 32), (6,)]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
# These read a value on the host, or have a result whose size depends on the data.
WAITING = {"_local_scalar_dense", "item", "equal", "nonzero", "masked_select", "bincount", "_unique2"}


class Operations(TorchDispatchMode):
    """Records what would be a launch: everything but views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if not operation.is_view and name not in ("empty", "_unsafe_view"):
            self.names.append(name)
        if name in ("_foreach_add_", "_foreach_sub_"):  # CUDA would fall back to a launch for each tensor
            assert all(tensor.is_contiguous() for tensor in [*args[0], *args[1]])
        return operation(*args, **(kwargs or {}))


def as_accelerator(monkeypatch):
    monkeypatch.setattr(tiles, "HOST_TYPES", ())
    monkeypatch.setattr(compress, "WIDE_KEY_TYPES", ("cpu",))


def model(layers, seed=0):
    torch.manual_seed(seed)
    return {f"{number}": torch.randn(shape) for number, shape in enumerate(LAYER * layers)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("top_k", "one_bit"), [(2, True), (20, False)])
@pytest.mark.parametrize(("accelerator", "size"), [(False, 2000), (True, 2000), (True, 2**25)])
def test_tensors_together_step_as_they_do_alone(accelerator, size, top_k, one_bit, device, monkeypatch):
    settings, rates = DistroSettings(16, top_k, one_bit, weight_decay=0.1), {"lr": 0.1, "decay": 0.9}
    alone, momenta = model(2), model(2, seed=1)
    chunkings = {name: Chunking.of(weights.shape, settings) for name, weights in alone.items()}
    steps = [{name: g for name, g in model(2, seed).items() if name != str(seed - 2)} for seed in (2, 3, 4)]
    results = {name: [] for name in alone}
    for name, chunking in chunkings.items():
        sent = None
        for gradients in steps:
            sent = single.encode(momenta[name], gradients.get(name), chunking, previous=sent, **rates)
            results[name].append(single.to_host(sent))
        single.apply_results(alone[name], results[name], chunking, settings, 0.1)

    if accelerator:
        as_accelerator(monkeypatch)
    monkeypatch.setattr(tiles, "ACCELERATOR_TILE" if accelerator else "CPU_TILE", size)
    together, joint_momenta = ({name: t.to(device) for name, t in model(2, seed).items()} for seed in (0, 1))
    chosen = {}
    for number, gradients in enumerate(steps):
        chosen = compress.encode_all(joint_momenta, gradients, chunkings, previous=chosen, **rates)
        for name, result in compress.to_host(chosen).items():
            assert np.array_equal(result.indices, results[name][number].indices)
            np.testing.assert_allclose(result.values, results[name][number].values, atol=1e-5)
    apply_all(together, results.get, chunkings, settings, 0.1)
    for name, weights in together.items():
        assert weights.cpu().numpy().tobytes() == alone[name].numpy().tobytes()
        torch.testing.assert_close(joint_momenta[name].cpu(), momenta[name])


def test_an_accelerators_launches_do_not_grow_with_the_tensors_and_none_waits(monkeypatch):
    as_accelerator(monkeypatch)
    launches = []
    for layers in (2, 12):
        weights = model(layers)
        for tensor in weights.values():
            tensor.grad = torch.randn_like(tensor)
        distro = Distro(weights, chunk=16, top_k=2, weight_decay=0.1)
        distro.apply([distro.encode(0.1)], 0.1)
        with Operations() as operations:
            distro.apply([distro.encode(0.1)] * 3, 0.1)
        launches.append(operations.names)
    assert launches[0] == launches[1]
    assert "bmm" in launches[0]
    assert not WAITING & set(launches[0])


def test_an_accelerator_other_than_cuda_needs_neither_take_nor_topk(monkeypatch):
    weights = model(1)
    for tensor in weights.values():
        tensor.grad = torch.randn_like(tensor)
    expected = Distro(weights, chunk=16, top_k=2).encode(0.1)
    monkeypatch.setattr(tiles, "HOST_TYPES", ())
    with Operations() as operations:
        assert Distro(weights, chunk=16, top_k=2).encode(0.1) == expected
    assert "gather" in operations.names
    assert not {"take", "topk"} & set(operations.names)


def test_an_accelerator_breaks_ties_as_the_host_does(monkeypatch):
    torch.manual_seed(0)
    magnitudes = torch.randint(50, (20, 4096)) * torch.logspace(-40, 36, 20)[:, None]
    expected = top_k(magnitudes, 8)
    as_accelerator(monkeypatch)
    assert torch.equal(top_k(magnitudes, 8), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, -3e38])
def test_an_accelerator_names_a_bad_gradient(bad, device, monkeypatch):
    as_accelerator(monkeypatch)
    gradients = {name: gradient.to(device) for name, gradient in model(1).items()}
    compress.check_gradients(gradients, 0.1)
    gradients["2"][3, 4] = bad
    with pytest.raises(TrainerError, match="gradient of 2 "):
        compress.check_gradients(gradients, 0.1)

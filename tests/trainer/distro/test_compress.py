import numpy as np
import pytest
import torch

from tests.trainer.distro import reference, single
from trainer.distro import compress, tiles
from trainer.distro.chunking import Chunking
from trainer.distro.compress import top_k
from trainer.distro.settings import DistroSettings

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("length", [1, 7, 64, 29 * 64, 49 * 49, 61 * 61, 4096, 65536])
def test_top_k_is_exact_even_among_ties(length):
    magnitudes = torch.cat([torch.rand(3, length), torch.randint(4, (3, length)), torch.zeros(1, length)])
    for k in {min(k, length) for k in (1, 2, 8, 32, 500)}:
        chosen = top_k(magnitudes, k)
        assert torch.equal(magnitudes.gather(1, chosen), magnitudes.topk(k).values)
        assert all(len(set(row)) == k for row in chosen.tolist())
        assert chosen[-1].tolist() == list(range(k))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("k", [3, 100])
@pytest.mark.parametrize(
    ("shape", "chunk"),
    [((192, 128), 64), ((200,), 64), ((3, 8, 10), 5), ((2, 3, 4, 4), 64), ((67, 58), 64), ((58, 67), 64)],
)
def test_matches_float64_over_several_steps(shape, chunk, k, device, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", 100)
    chunking = Chunking.of(shape, DistroSettings(chunk, k))
    momentum, expected, sent = torch.zeros(shape, device=device), np.zeros(shape), None
    for gradient in [
        torch.randn(shape),
        None,
        torch.randn(shape[::-1]).bfloat16().permute(*range(len(shape))[::-1]),
    ]:
        sent = single.encode(momentum, gradient, chunking, lr=0.5, decay=0.9, previous=sent)
        expected = 0.9 * expected + (0 if gradient is None else 0.5 * gradient.double().numpy())
        np.testing.assert_allclose(momentum.cpu(), expected, atol=1e-5)

        result, coefficients = single.to_host(sent), reference.coefficients(expected, chunk)
        np.testing.assert_allclose(
            result.values, np.take_along_axis(coefficients, result.indices, 1), atol=1e-5
        )
        largest = -np.sort(-np.abs(coefficients))[:, : chunking.kept]
        np.testing.assert_allclose(np.abs(result.values), largest, atol=1e-5)
        expected -= reference.reconstruct(shape, chunk, result.indices, result.values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lookahead_rounds_once_and_leaves_the_master(dtype, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", 20)
    master, momentum = torch.randn(30, 7), torch.randint(-2, 3, (30, 7)).float()
    before, out = master.clone(), torch.empty(7, 30, dtype=dtype).T
    compress.look_ahead(master, momentum, 0.01, out)
    assert torch.equal(out, (before - 0.01 * momentum.sign()).to(dtype))
    assert torch.equal(master, before)


@needs_cuda
def test_cuda_breaks_ties_as_the_cpu_does():
    magnitudes = torch.randint(50, (100, 4096)).float()
    assert torch.equal(top_k(magnitudes.cuda(), 8).cpu(), top_k(magnitudes, 8))


@needs_cuda
def test_cuda_steps_never_wait_for_the_device():
    settings = DistroSettings()
    momentum, gradient, weights = torch.randn(3, 256, 192, device="cuda")
    chunking = Chunking.of(weights.shape, settings)
    sent = single.encode(momentum, gradient, chunking, lr=0.1, decay=0.9)
    result = single.to_host(sent)
    torch.cuda.set_sync_debug_mode("error")
    try:
        single.encode(momentum, gradient, chunking, lr=0.1, decay=0.9, previous=sent)
        single.apply_results(weights, [result, result], chunking, settings, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")

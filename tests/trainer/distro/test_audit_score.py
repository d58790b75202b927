import numpy as np
import pytest
import torch

from tests.trainer.distro import single
from trainer.distro import tiles
from trainer.distro.audit_score import count_votes, support
from trainer.distro.chunking import Chunking
from trainer.distro.payload import TensorResult
from trainer.distro.settings import DistroSettings
from trainer.distro.transform import cosines


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def result_of(gradient, chunking):
    return single.to_host(single.encode(torch.zeros(gradient.shape), gradient, chunking, lr=1, decay=1))


@pytest.mark.parametrize("shape", [(48,), (32, 48), (35, 18), (3, 16, 32)])
def test_support_is_the_signed_coefficient_of_a_unit_chunk(shape, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", 16)
    chunking, gradient = Chunking.of(shape, DistroSettings(16, 4)), random(*shape)
    results = [result_of(random(*shape, seed=seed), chunking) for seed in (1, 2)]
    chunks = tiles.as_bands(gradient, chunking).transpose(1, 2).numpy()
    spectra = (cosines(chunking.height) @ chunks @ cosines(chunking.width).T).reshape(chunking.count, -1)
    spectra /= np.linalg.norm(spectra, axis=1, keepdims=True)
    expected = [np.take_along_axis(spectra, one.indices, 1) * np.sign(one.values) for one in results]
    np.testing.assert_allclose(support(gradient, results, chunking), expected, atol=1e-6)
    assert torch.equal(gradient, random(*shape))


def test_what_batches_have_in_common_earns_no_votes():
    chunking, common = Chunking.of((256, 256), DistroSettings(16, 8)), random(256, 256)
    theirs, ours, third = (common + random(256, 256, seed=seed) for seed in (1, 2, 3))
    results = [result_of(gradient, chunking) for gradient in (theirs, ours, third)]
    results.append(TensorResult(results[0].indices, np.sign(results[0].values).astype(np.int8)))
    supports = support(theirs, results, chunking), support(1000 * ours, results, chunking)
    assert supports[0][2].mean() > supports[0][0].mean() / 3  # the third result does point along it
    honest, copied, other, one_bit = (ayes / (ayes + noes) for ayes, noes in count_votes([supports]))
    assert copied < 0.2 and 0.45 < other < 0.55 and 0.8 < honest == one_bit


@pytest.mark.parametrize("value", [0, float("nan"), float("inf")])
def test_a_gradient_that_says_nothing_gives_no_votes(value):
    chunking = Chunking.of((16, 16), DistroSettings(16, 8))
    supported = support(torch.full((16, 16), float(value)), [result_of(random(16, 16), chunking)], chunking)
    assert count_votes([(supported, torch.zeros_like(supported))]) == [[0, 0]]

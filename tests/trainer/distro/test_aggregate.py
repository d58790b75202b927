"""The exact scheme against int64 arithmetic, and the bounds that it rests on."""

import numpy as np
import pytest
import torch

from tests.trainer.distro import reference, single
from trainer.distro import tiles
from trainer.distro.aggregate import BASIS_BITS, _dense, _inverse, _sparse, integer_basis, value_bits
from trainer.distro.chunking import Chunking
from trainer.distro.payload import TensorResult
from trainer.distro.settings import MAX_CHUNK, MAX_RESULTS, DistroSettings
from trainer.distro.transform import cosines
from trainer.errors import TrainerError

CPU = torch.device("cpu")
SHAPES = [
    ((128, 192), 64),
    ((192,), 64),
    ((3, 12, 10), 5),
    ((2, 2, 8, 6), 4),
    ((58, 67), 64),
    ((67, 58), 64),
    ((1,), 64),
    ((130, 65), 65),
    ((256, 256), 256),
]


def random_results(chunking, peers, seed=0, spread=1):
    """Indices come from a small pool, so that peers collide."""
    random = np.random.default_rng(seed)
    pool = random.permutation(chunking.size)[: 3 * chunking.kept]
    shape = (chunking.count, chunking.kept)
    return [
        TensorResult(
            random.permuted(np.tile(pool, (chunking.count, 1)), axis=1)[:, : chunking.kept],
            (random.normal(size=shape) * 10.0 ** random.uniform(-spread, spread, (shape[0], 1))).astype("f4"),
        )
        for _ in range(peers)
    ]


def stepped(weights, results, settings, lr=3e-4, device=CPU):
    tensor = torch.tensor(weights, device=device)
    single.apply_results(tensor, results, Chunking.of(weights.shape, settings), settings, lr)
    return tensor.cpu().numpy().tobytes()


def problem(shape=(128, 192), chunk=64, one_bit=False, peers=5, top_k=8, spread=1):
    settings = DistroSettings(chunk, top_k, one_bit, weight_decay=0.1)
    weights = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    return weights, random_results(Chunking.of(shape, settings), peers, spread=spread), settings


def test_every_basis_is_far_from_rounding_ties_and_keeps_sums_exact():
    for length in range(1, MAX_CHUNK + 1):
        scaled = 2**BASIS_BITS * cosines(length)
        # A float64 cosine that is a thousand last places off moves these by less than 1e-9.
        assert np.abs(scaled - np.floor(scaled) - 0.5).min() > 1e-7
        bits = value_bits(Chunking((length,), 1, length, 1))
        assert np.abs(np.rint(scaled)).sum(0).max() * 2**bits < 2**24


@pytest.mark.parametrize("length", [63, 64, 255, 256])
def test_the_largest_sums_are_exact(length):
    """All coefficients at full size, with the signs that add up in the basis's heaviest column."""
    basis = integer_basis(length, CPU).long().numpy()
    chunking = Chunking((length, length), length, length, 1)
    bits = value_bits(chunking)
    column = np.sign(basis[:, np.abs(basis).sum(0).argmax()])
    largest = 0
    # The last size puts the first product just under a power of two, so the second starts at full size.
    for size in (2**bits, 2**bits - 1, (2**23 - 1) // np.abs(basis).sum(0).max()):
        means = size * np.outer(column, column)
        indices = torch.arange(length**2, dtype=torch.int32)[None]
        actual = _inverse(indices, torch.tensor(means).int().view(1, -1), chunking, bits)
        expected = basis.T @ reference.rescale(means @ basis, bits)
        assert np.array_equal(actual.view(length, length), expected)
        largest = max(largest, expected.max())
    assert largest > 0.85 * 2**24


@pytest.mark.parametrize("one_bit", [True, False])
@pytest.mark.parametrize(("shape", "chunk"), SHAPES)
def test_matches_integer_arithmetic(shape, chunk, one_bit):
    for peers, top_k in [(1, 2), (6, 8), (2, 300)]:
        weights, results, settings = problem(shape, chunk, one_bit, peers, top_k)
        assert (
            stepped(weights, results, settings) == reference.step(weights, results, settings, 3e-4).tobytes()
        )


@pytest.mark.parametrize(("height", "width"), [(64, 64), (1, 50), (29, 3), (256, 256)])
def test_the_sparse_and_dense_products_agree(height, width):
    torch.manual_seed(0)
    indices = torch.randint(height * width, (5, 40), dtype=torch.int32).repeat(1, 3)
    values = torch.randint(-1100, 1100, (5, 120), dtype=torch.int32).clamp(-1024, 1024)
    arguments = (indices, values, height, integer_basis(width, CPU))
    assert torch.equal(_sparse(*arguments), _dense(*arguments))


@pytest.mark.parametrize("flush", [False, True])
def test_huge_and_subnormal_values(flush):
    weights, results, settings = problem((64, 64), chunk=4, peers=2, spread=37)
    limits = np.finfo(np.float32)
    for chunk, value in enumerate([limits.max, limits.smallest_subnormal, limits.tiny, 0.0, 2.0**-105]):
        for result in results:
            result.values[chunk] = np.copysign(value, result.values[chunk])
    expected = reference.step(weights, results, settings, 3e-4)
    torch.set_flush_denormal(flush)
    try:
        assert stepped(weights, results, settings) == expected.tobytes()
    finally:
        torch.set_flush_denormal(False)
    assert np.isfinite(expected).all()


@pytest.mark.parametrize("one_bit", [True, False])
def test_the_most_peers_naming_the_same_coefficients(one_bit):
    weights, results, settings = problem((4, 8), 4, one_bit, MAX_RESULTS, top_k=16)
    for result in results:
        result.values[0] = np.where(result.indices[0] % 2, 0.9999, -0.9999)
    assert stepped(weights, results, settings) == reference.step(weights, results, settings, 3e-4).tobytes()
    with pytest.raises(TrainerError, match="at most 1023"):
        stepped(weights, [*results, results[0]], settings)


def test_order_threads_and_tiles_change_no_bit(monkeypatch):
    weights, results, settings = problem((512, 576))
    expected, threads = stepped(weights, results, settings), torch.get_num_threads()
    monkeypatch.setattr(tiles, "CPU_TILE", 40_000)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert stepped(weights, results[::-1], settings) == expected
    finally:
        torch.set_num_threads(threads)


def test_the_callers_precision_changes_no_bit_and_is_kept():
    weights, results, settings = problem()
    expected = stepped(weights, results, settings)
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            assert stepped(weights, results, settings) == expected
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="no switches for single back ends")
def test_products_are_true_float32_under_the_newer_switches(monkeypatch):
    switches, seen, bmm = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul), set(), torch.bmm

    def watched_bmm(*args, **kwargs):
        seen.update(switch.fp32_precision for switch in switches)
        return bmm(*args, **kwargs)

    monkeypatch.setattr(torch, "bmm", watched_bmm)
    switches[0].fp32_precision, switches[1].fp32_precision = "tf32", "bf16"
    try:
        stepped(*problem())
        assert seen == {"ieee"}
        assert [switch.fp32_precision for switch in switches] == ["tf32", "bf16"]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_learning_rate_is_one_float32():
    weights, results, settings = problem()
    assert stepped(weights, results, settings, 0.1) == stepped(weights, results, settings, 0.1 + 1e-9)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("one_bit", [True, False])
@pytest.mark.parametrize(("shape", "chunk"), [*SHAPES, ((1536, 576), 64)])
def test_cuda_gives_the_same_bits_as_the_cpu(shape, chunk, one_bit):
    weights, results, settings = problem(shape, chunk, one_bit, peers=7, spread=30)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda"):
            assert stepped(weights, results, settings, device="cuda") == stepped(weights, results, settings)
    finally:
        torch.set_float32_matmul_precision("highest")

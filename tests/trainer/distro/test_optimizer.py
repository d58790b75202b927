import copy

import pytest
import torch
from torch import nn

from trainer import Distro
from trainer.errors import TrainerError


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    backward(model)
    return model


def backward(model):
    inputs = torch.randn(32, 16)
    model.zero_grad()
    loss = (model(inputs) - inputs[:, :4]).square().mean()
    loss.backward()
    return loss.item()


def bits(model):
    return [parameter.detach().numpy().tobytes() for parameter in model.parameters()]


@pytest.mark.parametrize("one_bit", [True, False])
def test_replicas_learn_and_stay_identical(model, one_bit):
    replicas = [model, copy.deepcopy(model)]
    optimizers = [Distro(m.named_parameters(), 16, 4, one_bit, weight_decay=0.01) for m in replicas]
    losses = []
    for _ in range(60):
        payloads = []
        for replica, distro in zip(replicas, optimizers, strict=True):
            with distro.lookahead(0.01):
                losses.append(backward(replica))
            payloads.append(distro.encode(0.01))
        optimizers[0].apply(payloads, 0.01)
        optimizers[1].apply(reversed(payloads), 0.01)
    assert bits(replicas[0]) == bits(replicas[1])
    assert losses[-1] < losses[0] / 5


def test_error_feedback_forgetting_and_reset(model):
    distro = Distro(model.named_parameters(), decay=1)
    first = distro.encode(0.1)
    model.zero_grad()
    distro.forget_last_result()
    assert distro.encode(0.1) == first
    assert distro.encode(0.1) != first
    distro.reset_momentum()
    assert distro.encode(0.1) == Distro(model.named_parameters()).encode(0.1)


def test_a_missing_gradient_is_zero(model):
    model[0].weight.grad.zero_()
    expected = Distro(model.named_parameters()).encode(0.1)
    model[0].weight.grad = None
    assert Distro(model.named_parameters()).encode(0.1) == expected


def test_a_sparse_gradient_counts_as_its_dense_form():
    table = nn.Embedding(8, 4, sparse=True)
    table(torch.tensor([1, 1, 5])).square().sum().backward()
    payload = Distro(table.named_parameters()).encode(0.1)
    table.weight.grad = table.weight.grad.to_dense()
    assert Distro(table.named_parameters()).encode(0.1) == payload


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_refused_encode_changes_nothing(model, bad):
    distro, twin = (Distro(model.named_parameters(), one_bit=False) for _ in range(2))
    assert distro.encode(0.1) == twin.encode(0.1)
    for arguments in [{"lr": -1}, {"lr": torch.nan}, {"lr": 0.1, "step": 2**32}, {"lr": 0.1, "batch": (1,)}]:
        with pytest.raises(TrainerError):
            distro.encode(**arguments)
    model[2].weight.grad[1, 3] = bad
    with pytest.raises(TrainerError, match=r"2\.weight"):
        distro.encode(0.1)
    backward(model)
    assert distro.encode(0.1) == twin.encode(0.1)


def test_a_refused_or_empty_apply_changes_nothing(model):
    distro = Distro(model.named_parameters(), weight_decay=0.1)
    payload, before = distro.encode(0.1), bits(model)
    with pytest.raises(ValueError, match="payload 1"):
        distro.apply([payload, payload[:-1]], 0.1)
    for payloads, lr in [(payload, 0.1), ([payload], torch.inf), ([payload], 11)]:
        with pytest.raises(TrainerError):
            distro.apply(payloads, lr)
    distro.apply([], 0.1)
    assert bits(model) == before


def test_lookahead_restores_every_bit_even_after_an_error(model):
    distro = Distro(model.named_parameters())
    payload, before = distro.encode(0.1), bits(model)
    expected = model[0].weight - 0.003 * model[0].weight.grad.sign()
    with pytest.raises(TrainerError, match="undo this step"), distro.lookahead(0.003):
        assert torch.equal(model[0].weight, expected)
        distro.apply([payload], 0.1)
    assert bits(model) == before
    distro.apply([payload], 0.1)
    assert bits(model) != before


def test_lookahead_into_a_compute_copy(model):
    distro, compute = Distro(model.named_parameters()), copy.deepcopy(model).bfloat16()
    distro.encode(0.1)
    distro.lookahead_into(compute.named_parameters(), 0.05)
    for master, copied in zip(model.parameters(), compute.parameters(), strict=True):
        assert torch.equal(copied, (master - 0.05 * master.grad.sign()).bfloat16())
    with pytest.raises(TrainerError, match="the copy has no"):
        distro.lookahead_into(compute[0].named_parameters(), 0.05)


def test_non_contiguous_parameters(model):
    twin = copy.deepcopy(model)
    twin[0].weight = nn.Parameter(model[0].weight.detach().T.contiguous().T)
    for replica in (model, twin):
        torch.manual_seed(1)
        backward(replica)
        distro = Distro(replica.named_parameters(), chunk=8)
        distro.apply([distro.encode(0.1)], 0.1)
    assert not twin[0].weight.is_contiguous()
    assert bits(twin) == bits(model)


def test_frozen_parameters_stay_put(model):
    frozen = model[0].weight.requires_grad_(False).clone()
    distro = Distro(model.named_parameters())
    distro.apply([distro.encode(0.1)], 0.1)
    assert torch.equal(model[0].weight, frozen)


def test_unusable_parameters_are_refused(model):
    weight, bias = model[0].parameters()
    for parameters, complaint in [
        (model.parameters(), "named_parameters"),
        ([], "no parameters"),
        ([("a", weight), ("a", bias)], "two parameters named a"),
        ([("a", weight), ("b", weight)], "two names"),
        ([("a", weight.bfloat16())], "a is torch.bfloat16"),
    ]:
        with pytest.raises(TrainerError, match=complaint):
            Distro(parameters)
    distro = Distro(model.named_parameters())
    model.bfloat16()
    with pytest.raises(TrainerError, match="float32"):
        distro.encode(0.1)

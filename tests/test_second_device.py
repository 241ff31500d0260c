"""The stand-in for a GPU must accept what a GPU accepts, and blame only what a GPU refuses or leaves on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from autograder.checking import expect_follows_device
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.checking.second_device import MISMATCH, _second_device
from autograder.checking.verdict import CaseFailed, NotChecked

pytestmark = pytest.mark.skipif(_second_device() is None, reason="this build of PyTorch has no second device")


def set_item(tensor, key, value):
    tensor[key] = value
    return tensor


def set_data(tensor, value):
    parameter = nn.Parameter(tensor.clone())
    parameter.data = value
    return parameter


def write_through(x, cut):
    whole = x.clone()
    cut(whole)[1].zero_()
    assert whole[1].abs().sum().item() == 0
    return whole


def gradient_through(x, cut):
    leaf = x.clone().requires_grad_()
    cut(leaf)[1].sum().backward()
    assert leaf.grad.sum().item() == 4
    return leaf.grad


def train(x, i):
    model = nn.Linear(4, 4).to(x.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    functional.cross_entropy(model(x), i).backward()
    optimizer.step()
    return model.state_dict()


# `x` is a 3 by 4 matrix and `i` holds three of its columns. Both are on the second device.
RIGHT = {
    "cpu index": lambda x, i: x[torch.arange(3), i],
    "cpu mask as an index": lambda x, i: x[torch.tensor([True, False, True])],
    "cpu scalar": lambda x, i: torch.where(x > 0, x, torch.tensor(0.0)),
    "new_zeros": lambda x, i: x.new_zeros(3, 4).scatter_add(1, i[:, None], x),
    "view of a new tensor": lambda x, i: torch.zeros(4, device=x.device).add_(x[0])[1:],
    "numpy and back": lambda x, i: torch.from_numpy(x.cpu().numpy()).to(x.device),
    "copy from the cpu": lambda x, i: set_item(x.clone(), 0, torch.ones(4)),
    "copy to the cpu and back": lambda x, i: set_item(torch.zeros(3, 4), 0, x[0]).to(x.device),
    "split": lambda x, i: x.split(1)[0] + x,
    "split into masks": lambda x, i: x[0].masked_fill((x > 5).flatten().split([4, 8])[0], 0),
    "chunk": lambda x, i: x.chunk(2, dim=1)[1] * x[:, :2],
    "unbind": lambda x, i: x.unbind(1)[0] * i,
    "iteration": lambda x, i: torch.stack([row + 1 for row in x]) + x,
    "one-argument where": lambda x, i: x.index_select(0, torch.where(i > 0)[0]),
    "nonzero as a tuple": lambda x, i: x.nonzero(as_tuple=True),
    "write through split": lambda x, i: write_through(x, lambda t: t.split(1)),
    "write through iteration": lambda x, i: write_through(x, list),
    "gradient through split": lambda x, i: gradient_through(x, lambda t: t.split(1)),
    "gradient through iteration": lambda x, i: gradient_through(x, list),
    "data from the same device": lambda x, i: set_data(x, x[:2].clone()),
    "deep copy": lambda x, i: copy.deepcopy(nn.Linear(4, 2).to(x.device))(x),
    "training": train,
}
WRONG = {
    "add": lambda x, i: x + torch.ones(4),
    "gather": lambda x, i: x.gather(1, torch.arange(3)[:, None]),
    "scatter_reduce": lambda x, i: torch.zeros(4, 4).scatter_reduce(0, i[:, None].expand(-1, 4), x, "mean"),
    "in place into the cpu": lambda x, i: torch.zeros(3, 4).scatter_add_(1, i[:, None], x),
    "cpu tensor indexed": lambda x, i: torch.eye(4)[i].to(x.device),
    "cpu tensor indexed by where": lambda x, i: torch.eye(4)[torch.where(i > 0)].to(x.device),
    "stack with a cpu scalar": lambda x, i: torch.stack([x.sum(), torch.tensor(0.0)]),
    "numpy": lambda x, i: torch.from_numpy(x.numpy()).to(x.device),
    "cpu layer": lambda x, i: nn.Linear(4, 2)(x),
    "result on the cpu": lambda x, i: torch.tensor(x.tolist()),
    "piece meets the cpu": lambda x, i: x.split(1)[0] + torch.ones(4),
    "piece of a cpu tensor": lambda x, i: torch.ones(3, 4).split(1)[0] + x,
    "data from the cpu": lambda x, i: set_data(x, torch.ones(3, 4)).shape,
}
NOT_CHECKED = {
    "data moves a tensor to the device": lambda x, i: set_data(torch.ones(3, 4), x),
    "sparse data": lambda x, i: set_data(torch.ones(3), torch.ones(3).to_sparse()),
    "another error": lambda x, i: x.view(5),
}


def outcome(probe):
    x, i = torch.arange(12.0).view(3, 4), torch.tensor([1, 0, 3])
    try:
        expect_follows_device(lambda device: probe(x.to(device), i.to(device)))
    except NotChecked:
        return "not checked"
    except CaseFailed as failure:
        assert failure.finding.mistake is WRONG_DEVICE
        return "wrong device"
    except (RuntimeError, TypeError) as error:
        assert MISMATCH.search(str(error))
        return "wrong device"
    return "passed"


@pytest.mark.parametrize("name", RIGHT)
def test_right_code_passes(name):
    assert outcome(RIGHT[name]) == "passed"


@pytest.mark.parametrize("name", WRONG)
def test_wrong_device_is_named(name):
    assert outcome(WRONG[name]) == "wrong device"


@pytest.mark.parametrize("name", NOT_CHECKED)
def test_other_trouble_is_not_blamed_on_the_device(name):
    assert outcome(NOT_CHECKED[name]) == "not checked"

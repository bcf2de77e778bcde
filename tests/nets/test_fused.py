"""The backward passes by hand, against autograd on each operation's definition."""

import pytest
import torch

from heldout.models.devices import training_products
from heldout.nets import fused
from heldout.nets.layers import Attention, RotaryEmbedding


def assert_same_with_gradients(found, expected, inputs, **tolerance):
    weights = torch.randn_like(expected)
    ours, exact = (torch.autograd.grad((y * weights).sum(), inputs) for y in (found, expected))
    torch.testing.assert_close([found.to(expected.dtype), ours], [expected, exact], **tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_squared_relu():
    x = torch.randn(2, 5, 4, requires_grad=True)
    assert_same_with_gradients(fused.squared_relu(x), x.clamp(min=0) ** 2, [x])


@pytest.mark.parametrize("time", [1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_add_previous(time, dtype):
    x, share = torch.randn(2, time, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    expected = torch.stack([x[:, t] + (t > 0) * share * x[:, t - 1] for t in range(time)], 1)
    tolerance = {"atol": 0.03, "rtol": 0} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(fused.add_previous(x.detach(), share, x.dtype), expected)
    assert_same_with_gradients(
        fused.add_previous(x, share, dtype), expected, [x, share], **tolerance
    )


@pytest.mark.parametrize("way", ["complex", "half precision on a GPU", "compiled"])
def test_rotation(way, monkeypatch):
    x = torch.randn(2, 3, 5, 4, requires_grad=True)  # [batch, heads, time, head_width]
    angles = torch.arange(2, 7)[:, None] * torch.tensor([1, 0.1])
    a, b = x[..., 0::2], x[..., 1::2]
    rotated = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
    given, tolerance = x, {}
    if way == "compiled":
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    elif way != "complex":
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        given, tolerance = x.bfloat16(), {"atol": 0.03, "rtol": 0}
    found = RotaryEmbedding(base=100)(given, start=2)
    assert_same_with_gradients(found, torch.stack(rotated, -1).flatten(-2), [x], **tolerance)


def test_a_cpus_faster_products_are_still_float32():
    attention, x = Attention(64, 2, 0.0), torch.randn(4, 96, 64, requires_grad=True)
    with training_products("cpu"):
        found = attention(x)
        [ours] = torch.autograd.grad(found.square().sum(), x)
    expected = attention.double()(x.double())
    [exact] = torch.autograd.grad(expected.square().sum(), x)
    torch.testing.assert_close([found, ours], [expected.float(), exact], atol=2e-6, rtol=0)

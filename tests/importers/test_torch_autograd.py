import numpy as np
import pytest

import polycast as pc

torch = pytest.importorskip("torch")


def compute_residual(net, x):
    u = net(x)
    (gradient,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    (second,) = torch.autograd.grad(gradient[:, 1].sum(), x, create_graph=True)
    return gradient[:, :1] + u * gradient[:, 1:] - 0.01 * second[:, 1:]


def compute_residual_with_transforms(net, x):
    def evaluate(point):
        return net(point)[0]

    gradient = torch.func.vmap(torch.func.grad(evaluate))(x)
    hessian = torch.func.vmap(torch.func.hessian(evaluate))(x)
    return gradient[:, :1] + net(x) * gradient[:, 1:] - 0.01 * hessian[:, 1, 1:]


@pytest.mark.parametrize("function", [compute_residual, compute_residual_with_transforms])
def test_load_model_follows_autograd(function):
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid(), nn.SiLU(), nn.Linear(4, 1)
    net = nn.Sequential(*layers).double()
    model = pc.load_model(lambda x: function(net, x), example=torch.zeros(1, 2).double())
    points = np.random.default_rng(0).normal(size=(9, 2))
    expected = compute_residual(net, torch.tensor(points, requires_grad=True)).detach()
    np.testing.assert_allclose(model(points), expected, atol=1e-14)
    assert any(getattr(node, "title", "").startswith("sech2") for node in model.graph.nodes)

"""Each layer's Taylor coefficients against PyTorch's autodiff of PyTorch's own layer."""

import numpy as np
import pytest
from onnx_models import make_model, node

import polycast as pc
from polycast.tracing import activations
from polycast.tracing.layers import normalization, pooling, radial, recurrent
from polycast.tracing.layers.attention import apply_attention
from polycast.tracing.layers.convolution import convolve, convolve_transposed
from polycast.tracing.tensor import create_input_tensors, finish_graph

torch = pytest.importorskip("torch")
F, T = torch.nn.functional, torch.from_numpy
rng = np.random.default_rng(0)


def assert_like_torch(layer, torch_layer, shape):
    """Compare derivatives up to the third along a random line, and values on constants."""
    center, direction = rng.normal(size=shape), rng.normal(size=shape)
    (t,) = create_input_tensors([()])
    y = layer(t * direction + center)
    model = pc.Model(finish_graph(t.builder, [y]))
    weights = rng.normal(size=y.shape)
    actual = pc.taylor(model, [0], 3).coefficients @ weights.ravel() * [1, 1, 2, 6]

    s = torch.zeros((), dtype=torch.float64, requires_grad=True)
    reference = torch_layer(s * T(direction) + T(center))
    assert y.shape == reference.shape
    assert np.allclose(layer(center), reference.detach(), rtol=1e-12, atol=1e-14)
    expected = [(reference * T(weights)).sum() + s**4]  # s⁴ keeps every derivative in the tape
    for _ in range(3):
        expected += torch.autograd.grad(expected[-1], s, create_graph=True)
    assert np.allclose(actual, [value.item() for value in expected], rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("groups", "width"), [(1, 3), (2, 4), (4, 1)])
def test_convolve_matches_torch(rank, groups, width):
    shape, bias = (2, 4, *[5] * rank), rng.normal(size=groups * width)
    options = {"strides": 2, "pads": 1, "dilations": 2, "groups": groups}
    torch_options = {"stride": 2, "padding": 1, "dilation": 2, "groups": groups}
    w = rng.normal(size=(groups * width, 4 // groups, *[2] * rank))
    assert_like_torch(
        lambda x: convolve(np.tanh(x), w, bias, **options),
        lambda x: getattr(F, f"conv{rank}d")(x.tanh(), T(w), T(bias), **torch_options),
        shape,
    )
    v, transposed = rng.normal(size=(4, width, *[3] * rank)), getattr(F, f"conv_transpose{rank}d")
    assert_like_torch(
        lambda x: convolve_transposed(np.tanh(x), v, bias, output_padding=1, **options),
        lambda x: transposed(x.tanh(), T(v), T(bias), output_padding=1, **torch_options),
        shape,
    )


WINDOW = {"strides": 2, "pads": 1, "ceil_mode": True}
A, B, C, D = rng.uniform(0.5, 2, (4, 4))
MASK = rng.random((4, 4)) < 0.5
MASK[0], MASK[1, 1] = False, True
CASES = {
    "max": (
        lambda x: pooling.max_pool(np.sin(x), 3, **WINDOW),
        lambda x: F.max_pool2d(x.sin(), 3, 2, 1, ceil_mode=True),
    ),
    "average": (
        lambda x: pooling.average_pool(np.sin(x), 3, count_pads=True, **WINDOW),
        lambda x: F.avg_pool2d(x.sin(), 3, 2, 1, ceil_mode=True),
    ),
    "adaptive": (
        lambda x: pooling.adaptive_pool(np.sin(x), (3, 5)),
        lambda x: F.adaptive_avg_pool2d(x.sin(), (3, 5)),
    ),
    "batch": (
        lambda x: normalization.batch_norm(np.sin(x), A, B, C, D, 0.1),
        lambda x: F.batch_norm(x.sin(), T(A), T(B), T(C), T(D), eps=0.1),
    ),
    "layer": (
        lambda x: normalization.layer_norm(x, -1, A, B, 0.1),
        lambda x: (x - x.mean(-1, True)) / (x.var(-1, False, True) + 0.1).sqrt() * T(A) + T(B),
    ),
    "group": (
        lambda x: normalization.group_norm(x, 2, A, B, 0.1),
        lambda x: F.group_norm(x, 2, T(A), T(B), 0.1),
    ),
    "rms": (
        lambda x: normalization.rms_norm(x, -1, A, 0.1),
        lambda x: x / (x.square().mean(-1, True) + 0.1).sqrt() * T(A),
    ),
    "causal attention with shared heads": (
        lambda x: apply_attention(x, np.sin(x[:, :2]), x[:, 2:], causal=True)[0],
        lambda x: _attend(x, x[:, :2].sin(), x[:, 2:], is_causal=True, enable_gqa=True),
    ),
    "masked attention": (
        lambda x: apply_attention(x, np.sin(x), x, mask=np.where(MASK, A, -np.inf), scale=0.3)[0],
        lambda x: _attend(x, x.sin(), x, T(np.where(MASK, A, -np.inf)), scale=0.3),
    ),
    "gaussian": (
        lambda x: radial.evaluate_kernel("rbf", x, np.stack([A, B]), C[:2], 0, 0),
        lambda x: (-T(C[:2]) * (x[..., None, :] - T(np.stack([A, B]))).square().sum(-1)).exp(),
    ),
    "exponential": (
        lambda x: np.exp(np.sqrt(radial.compute_squared_distances(x, np.stack([A, B]))) * -0.5),
        lambda x: (-0.5 * (x[..., None, :] - T(np.stack([A, B]))).norm(dim=-1)).exp(),
    ),
    "log_softmax": (lambda x: activations.log_softmax(x, 1), lambda x: x.log_softmax(1)),
    "logsumexp": (lambda x: activations.logsumexp(x, (1, 3)), lambda x: x.logsumexp((1, 3))),
    "prelu": (lambda x: activations.prelu(x, A[:, None, None]), lambda x: F.prelu(x, T(A))),
    **{
        name: (getattr(activations, name), getattr(F, name))
        for name in ("silu", "gelu", "mish", "selu", "celu", "softsign")
    },
}


def _attend(*arguments, **options):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*arguments, **options)


@pytest.mark.parametrize("name", CASES)
def test_layers_match_torch(name):
    assert_like_torch(*CASES[name], (2, 4, 4, 4))


def test_max_pool_ignores_padding():
    model = pc.load_model(lambda x: pooling.max_pool(x, 3, pads=1), example=np.zeros((1, 1, 3)))
    assert not pc.taylor(model, [3, 1, 2], 1).kinks


@pytest.mark.parametrize(
    ("name", "order", "options"),
    [
        ("RNN", "h", {}),
        ("GRU", "rzh", {}),
        ("LSTM", "ifco", {}),
        ("LSTM", "ifco", {"proj_size": 2}),
    ],
)
def test_run_sequence_matches_torch_in_both_directions(name, order, options):
    torch.manual_seed(0)
    module = getattr(torch.nn, name)(2, 3, bidirectional=True, dtype=torch.float64, **options)

    def run_layer(x):
        halves = []
        for reverse, weights in enumerate(module.all_weights):
            arrays = [w.detach().numpy().T for w in weights]
            extra = {"projection": arrays[4]} if options else {}
            cell = getattr(recurrent, f"{name}Cell")(
                recurrent.split_gates(order, *arrays[:4]), **extra
            )
            halves.append(recurrent.run_sequence(cell, x, reverse=reverse)[0])
        return np.concatenate(halves, -1)

    assert_like_torch(run_layer, lambda x: module(x)[0], (4, 2, 2))


def gru(steps="T", state_input=False, **attributes):
    draw = np.random.default_rng(1)
    shapes = {"w": (1, 6, 1), "r": (1, 6, 2), "b": (1, 12), "h": (1, 1, 2)}
    weights = {name: draw.normal(size=shape) for name, shape in shapes.items()}
    inputs = {"x": [steps, 1, 1]} | ({"h": list(weights.pop("h").shape)} if state_input else {})
    operation = node("GRU", ["x", "w", "r", "b", "", "h"], ["", "y"], hidden_size=2, **attributes)
    return make_model([operation], inputs, weights=weights, dtype="f8")


def test_load_model_step_matches_long_sequence():
    xs = np.sin(np.arange(100.0))
    step, whole = pc.load_model(gru(), step=True), pc.load_model(gru(100))
    assert step.input_names == ("h0", "h1", "x0") and step.output_names[:2] == (
        "h0_next",
        "h1_next",
    )
    state, slope = step.initial_state, np.zeros(2)  # the slope is along the 90th input
    for t, x in enumerate(xs):
        terms = pc.taylor(step, [*state, x], 1).coefficients[:, :2]
        state, slope = terms[0], np.append(slope, t == 90) @ terms[1:]
    assert np.allclose(pc.taylor(whole, xs, 3, wrt=[90]).coefficients[:2], [state, slope], 1e-10, 0)
    assert len(pc.load_model(gru(300)).graph.nodes) < 3.05 * len(whole.graph.nodes)


def test_load_model_merges_state_input_into_state():
    step = pc.load_model(gru(1, state_input=True), step=True)
    assert step.inputs == (("state", (2,)), ("x", (1, 1, 1)))
    assert (step([1, 2, 3])[:2] == pc.load_model(gru(1, state_input=True))([3, 1, 2])).all()
    assert pc.load_model(step, names=["p", "q", "u"]).n_states == 2


def test_load_model_rejects_step_of_unsteppable_model():
    with pytest.raises(pc.UnsupportedError, match="backwards"):
        pc.load_model(gru(direction="reverse"), step=True)
    with pytest.raises(pc.InputError, match=r"gets 5 steps.*length 1"):
        pc.load_model(gru(5), step=True)
    assert pc.load_model(gru(5), step=True, example=np.zeros((1, 1, 1))).n_inputs == 3

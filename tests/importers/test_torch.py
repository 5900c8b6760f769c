"""PyTorch modules and functions against PyTorch's own autodiff, in float64."""
# ruff: noqa: E501, SIM905

import contextlib
import copy
import random
import threading
from unittest.mock import patch

import numpy as np
import pytest
import torch
from importers.autodiff import assert_same_series
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import polycast as pc
from polycast.graph.nodes import Linear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Each(nn.Module):
    """Every part applied to one input. Weights and statistics are random."""

    def __init__(self, *parts):
        super().__init__()
        self.parts, self.held = parts, nn.ModuleList(p for p in parts if isinstance(p, nn.Module))
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.double().eval().state_dict().items():
            if weight.is_floating_point():
                weight.normal_(0, 0.5, generator=generator)
                weight.copy_(weight.exp() if "var" in name else weight)

    def forward(self, x):
        return [part(x) for part in self.parts]


class Using(nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, x):
        return self.function(self.module, x)


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    variance, mean = torch.var_mean(x, tuple(range(-len(shape), 0)), correction=0, keepdim=True)
    y = (x - mean) / (variance + eps).sqrt()
    return y if weight is None else y * weight + bias


def instance_norm(x, mean, variance, weight, bias, own_statistics, momentum, eps):
    if own_statistics:
        return F.group_norm(x, x.shape[1], weight, bias, eps)
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


# The third derivatives of these fused norms disagree with differences of their own second
# derivatives, and these activations round their slopes to float32. So they are spelt out.
UNFUSED = {
    "layer_norm": layer_norm,
    "instance_norm": instance_norm,
    "hardswish": lambda x, inplace: x * (x + 3).clamp(0, 6) / 6,
    "hardsigmoid": lambda x, inplace: (x + 3).clamp(0, 6) / 6,
}


def assert_like_torch(module, shape, order=3):
    point = np.random.default_rng(1).normal(size=shape)
    model = pc.load_model(module, example=point)

    def function(flat):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), patch.multiple(F, **UNFUSED):
            return torch.cat([y.ravel() for y in tree_leaves(module(flat.reshape(shape)))])

    assert_same_series(model, function, point.ravel(), order)


def in_place(x):
    y = torch.zeros(3, 4, dtype=x.dtype)
    y[:, 0] = x[:, 1].sin()
    y[1:, 1::2] += x[:2, :2] ** 2
    row = y[0]
    row.mul_(3).sub_(x[2].tanh())
    y[y < -0.1] = 0.5
    y[[0, 2], [3, 3]] = x[0, :2]
    y.diagonal().add_(1)
    z = torch.empty_like(x)
    z.fill_(2)
    with torch.no_grad():
        z[0] = 3
    return F.relu(y * z, inplace=True)


INDEX = torch.tensor([[2, 0, 0, 1], [1, 1, 2, 0]])
MASK = torch.tensor([True, False, True, True])
CAUSAL = torch.ones(3, 3, dtype=torch.bool).triu(1)
WEIGHTS = torch.linspace(-1, 2, 16, dtype=torch.float64).reshape(4, 4).sin()

GROUPS = {
    "activations": ((3, 4), lambda: [
        nn.Tanh(), nn.Sigmoid(), nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(4), nn.PReLU(),
        nn.ELU(0.7), nn.SELU(), nn.CELU(0.5), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(),
        nn.Softplus(), nn.Softplus(2, 1), nn.Softsign(), nn.Hardtanh(-0.5, 0.7), nn.Hardswish(), nn.Hardsigmoid(),
        nn.LogSigmoid(), nn.Softmax(0), nn.LogSoftmax(1), nn.Softshrink(), nn.Hardshrink(),
        nn.Threshold(0.4, 2), nn.Dropout(), nn.AlphaDropout(), nn.Tanhshrink(), nn.Softmin(1),
    ]),
    "arithmetic": ((3, 4), lambda: [
        *(lambda x, name=name: getattr(torch, name)(x.sigmoid()) for name in (
            "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh asin acos atan asinh atanh "
            "sqrt rsqrt reciprocal square erf erfc neg abs deg2rad rad2deg").split()),
        lambda x: [torch.add(x, x[0], alpha=2), 1 - x, x.sub(x[1], alpha=3), x / x[0], 2 / x, 2**x],
        lambda x: [x**3, x.abs() ** 1.5, x.exp() ** x, x.atan2(x[0]), x.hypot(x[1]), x.logaddexp(x[0])],
        lambda x: [x.clamp(min=0.1), x.clamp(x[0], x[0] + 1), x.max(x[0] / 2), x.minimum(x[1] / 2)],
        lambda x: [torch.where((x > 0) & ~(x >= 1) | (x < -1), x * x, 0.5), (x <= 0).double() * x],
        lambda x: [x.masked_fill(MASK, 2), x.masked_fill(x > 0, 1), x.sign() * x, (x > 0).sum() * x],
        lambda x: [x.sum(), x.sum((0, 1), keepdim=True), x.mean(0), x.prod(1), x.amax(1), x.min()],
        lambda x: [x.max(1).values, x.cumsum(1), x.cumprod(0), x.logsumexp(1), x.sort(0, True)[0]],
        lambda x: [x.topk(2).values, x.norm(), x.norm(3, 1), x.var(0, correction=0), (x > 1).any(0) * x],
        lambda x: [x @ x.T, x @ WEIGHTS, WEIGHTS @ x[0], x[0].dot(x[1]), x[0].outer(x[1]), x.trace()],
        lambda x: [torch.addmm(x, WEIGHTS[:3], WEIGHTS, beta=2, alpha=3), torch.tensordot(x, x)],
        lambda x: [torch.einsum("ij,kj,jl->ikl", x, x, WEIGHTS), torch.linalg.cross(x.T, x.T.exp())],
        lambda x: [x[:, :3].det(), x[:, :3].inverse(), torch.linalg.solve(x[:, :3], x[:, 3])],
        lambda x: [x.new_ones(2) * x.shape[0], torch.full_like(x, 2) * x, torch.arange(4) * x],
    ]),
    "moving": ((3, 4), lambda: [
        lambda x: [x.T.reshape(2, 6), x.view(-1)[1::3], x[None, ..., -1], x.flip(1), x.roll(1, 0)],
        lambda x: [*x.split(2), *x.chunk(2, 1), *x.unbind(1), x.repeat(2, 1), x[0].expand(2, 4)],
        lambda x: [torch.cat([x, WEIGHTS]), torch.stack([x, x], 1), x.tril(), x[0].diag(), x.unfold(1, 2, 1)],
        lambda x: [x[INDEX], x.gather(0, INDEX), x[:, MASK], x.index_select(1, INDEX[0])],
        lambda x: [x.scatter(0, INDEX[:1], 1.5), x.scatter(0, INDEX[:1], -x[:1]), x.repeat_interleave(2, 1)],
        lambda x: [x.scatter_add(0, INDEX, x[:2] ** 2), x.index_add(0, INDEX[0], x.T @ x)],
        lambda x: [F.pad(x, (1, -1, 0, 2), value=0.5), F.pad(x, (1, 1)), F.pad(x, (2, 1), "reflect")],
        lambda x: [F.pad(x, (1, 1), "circular"), F.interpolate(x[None], scale_factor=1.5)],
        Using(nn.Embedding(3, 4), lambda embedding, x: embedding(INDEX[0, :3]) * x),
    ]),
    "rewritten by PyTorch": ((3, 4), lambda: [
        in_place, nn.GLU(), nn.RReLU(), lambda x: [x.std(1), F.normalize(x), x.lerp(x[0], 0.3)],
        lambda x: [F.cosine_similarity(x, x.exp()), x.diff(), torch.addcmul(x, x, x), x.logit(0.1)],
        lambda x: F.interpolate(x[None, None], size=(5, 3), mode="bilinear"),
        lambda x: F.mse_loss(x, x.sin()), nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
        nn.utils.weight_norm(nn.Linear(4, 2)), nn.utils.spectral_norm(nn.Linear(4, 2)),
        Using(nn.Bilinear(4, 4, 2), lambda layer, x: layer(x, x.cos())),
        nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Unflatten(1, (1, 4)), nn.InstanceNorm1d(1), nn.Conv1d(1, 2, 2), nn.MaxPool1d(2)),
    ]),
    "images": ((1, 4, 5, 6), lambda: [
        nn.Sequential(nn.Conv2d(4, 2, (2, 3), (2, 1), 1, (1, 2)), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()),
        nn.Conv2d(4, 8, 2, padding="same", groups=2), nn.Conv2d(4, 4, 3, groups=4, bias=False),
        nn.Conv2d(4, 1, 3, padding=1, padding_mode="replicate"), nn.Conv3d(1, 2, 2),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2, dilation=2), nn.ConvTranspose3d(1, 1, 2),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 3, 4), nn.AvgPool1d(2), nn.ConvTranspose1d(2, 1, 2)),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool3d(2), nn.AvgPool2d(3, 2, 1, True),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False), nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveAvgPool2d((2, 4)), nn.AdaptiveMaxPool2d(2), nn.PixelShuffle(2), nn.Dropout2d(),
        nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.LayerNorm((5, 6)),
        nn.InstanceNorm2d(4, track_running_stats=True), nn.RMSNorm(6),
    ]),
    "recurrent": ((3, 2, 2), lambda: [
        nn.RNN(2, 2), nn.RNN(2, 3, nonlinearity="relu", bias=False), nn.GRU(2, 2, 2, dropout=0.5),
        nn.GRU(2, 2, bidirectional=True, batch_first=True), nn.LSTM(2, 2, 2, bidirectional=True),
        nn.LSTM(2, 3, proj_size=2), Using(nn.GRU(2, 2), lambda gru, x: gru(x[0], x[1, :1])),
        *(Using(cell(2, 2), lambda cell, x: cell(x[1], cell(x[0])))
          for cell in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)),
    ]),
    "attention": ((1, 3, 4), lambda: [
        nn.TransformerEncoderLayer(4, 2, 5, activation="gelu", batch_first=True),
        Using(nn.MultiheadAttention(4, 2, batch_first=True), lambda m, x: m(x, x, x, attn_mask=CAUSAL)),
        lambda x: F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True, scale=0.3),
        lambda x: F.scaled_dot_product_attention(x, x, x, ~CAUSAL),
        lambda x: (x @ x.mT).masked_fill(CAUSAL, -torch.inf).softmax(-1),
    ]),
}  # fmt: skip


@pytest.mark.parametrize("name", GROUPS)
def test_taylor_matches_autodiff(name):
    shape, parts = GROUPS[name]
    assert_like_torch(Each(*parts()), shape)


def test_load_model_matches_operators_without_higher_derivatives():
    module = Each(lambda x: torch.cdist(x, WEIGHTS), lambda x: x.nan_to_num())
    assert_like_torch(module, (3, 4), order=1)


def test_load_model_keeps_float64_weights():
    layer = nn.Linear(1, 1).double()
    nn.init.constant_(layer.weight, 1 + 2.0**-50)
    assert pc.taylor(layer, at=[0.0], order=1).coefficient((1,)) == 1 + 2.0**-50


def test_load_model_keeps_cancelling_weights_in_graph():
    class Factored(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(WEIGHTS.clone()), nn.Parameter(WEIGHTS.cos())

        def forward(self, x):
            return x @ (self.a @ self.b) + (self.a[0] / 3 - self.b[0])

    graph = pc.load_model(module := Factored(), example=np.zeros(4)).graph
    linear = [node for node in graph.nodes if isinstance(node, Linear)]
    stored = [m.weights for node in linear for _, m in node.terms] + [n.bias for n in linear]
    allowed = torch.cat([module.a.ravel(), module.b.ravel(), module.a[0] / 3]).abs().tolist()
    actual = np.abs(np.concatenate([array.ravel() for array in stored if array is not None]))
    assert set(actual) <= {*allowed, 1.0}


def test_load_model_preserves_module_and_random_state():
    class Noting(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.lock = nn.Linear(2, 2), nn.BatchNorm1d(2), threading.Lock()
            self.seen = []

        def forward(self, x):
            self.seen.append(1)
            return {"mean": self.linear(x), "sample": self.norm(x) + torch.randn_like(x)}

    module, example = Noting(), torch.ones(3, 2)
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = pc.load_model(module, example=example, outputs="mean")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and module.seen == [] and torch.equal(torch.get_rng_state(), state)
    expected = module.linear(example).detach().ravel()
    nn.init.zeros_(module.linear.weight)
    np.testing.assert_allclose(model(example.ravel()), expected, atol=1e-6)
    with pytest.raises(pc.UnsupportedError, match=r"BatchNorm1d 'norm'.*eval.*randn_like.*random"):
        pc.load_model(module, example=example)


def test_load_model_reads_batch_norm_statistics():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Dropout()).double()
    module(torch.randn(50, 2, dtype=torch.float64) * 3 + 5)
    with pytest.raises(pc.UnsupportedError, match=r"BatchNorm.*model\.eval\(\)"):
        pc.taylor(module, at=[5, 4], order=2)
    module[1].eval()
    with pytest.raises(pc.UnsupportedError, match=r"Dropout '3'.*random.*model\.eval\(\)"):
        pc.load_model(module)
    model = pc.load_model(module.eval(), example=[5, 4])  # the batch's axis is added
    assert_same_series(model, lambda x: module(x[None])[0], np.array([5.0, 4.0]))


def test_load_model_unrolls_long_gru():
    gru = Each(Using(nn.GRU(1, 2), lambda gru, x: gru(x)[1]))
    model, point = pc.load_model(gru, example=np.zeros((100, 1))), np.sin(np.arange(100.0))
    assert_same_series(model, lambda x: gru(x[:, None])[0][0], point, order=2)
    assert len(model.graph.nodes) < 20 * 100


def test_load_model_steps_with_state_argument():
    lstm = Each(nn.LSTM(2, 3)).parts[0]
    x, h, c = (torch.linspace(-1, n, n, dtype=torch.float64)[None] for n in (2, 3, 3))
    step = pc.load_model(lstm, example=(x, (h, c * 2)), step=True, outputs="output0")
    y, (h_next, c_next) = lstm(x, (h, c))
    assert (step.n_states, step.n_inputs) == (6, 8)
    expected = torch.cat([h_next, c_next, y], 1).detach()
    np.testing.assert_allclose(step(torch.cat([h, c, x], 1)), expected, rtol=1e-12)


def test_load_model_accepts_functions_methods_and_programs():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 2)

        def forward(self, x, word, gain=1.0):
            return self.encode(x * gain) * self.table(word)

        def encode(self, x):
            return x.sin() * self.table.weight[0]

    module, x, word = Lookup(), torch.tensor([0.3, 0.5]), torch.tensor(3)
    sample = {"word": word, "x": x, "gain": 2.0}
    for model, expected in [
        (pc.load_model(module, example=(x, word), fixed={"word": 4}), module(x, word + 1)),
        (pc.load_model(module, example=sample, fixed={"word": 3, "gain": 2}), module(x, word, 2)),
        (pc.load_model(module.encode, example=x), module.encode(x)),
        (pc.load_model(lambda x: [module.encode(x)[0], 1.0], example=x), module.encode(x)[:1]),
        (pc.load_model(torch.export.export(nn.Tanh(), (x,))), x.tanh()),
    ]:
        np.testing.assert_allclose(model(x)[: len(expected)], expected.detach(), atol=1e-6)
    with pytest.raises(pc.UnsupportedError, match="fixed="):
        pc.load_model(module, example=(x, word))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"control flow(.|\n)*x\.sum\(\) > 0"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond, which is data"),
        (lambda x: x.lgamma().floor() + x.digamma(), "lgamma, floor, digamma"),
        (lambda x: x[x > 0], "depends on the input"),
        (lambda x: x[x.max(0).indices[None]], "index or a mask"),
        (lambda x: x * x[0].item(), "Python number"),
        (lambda x: x.long() * x, "a cast to int64"),
        (lambda x: x + random.random(), "random"),
        (lambda x: x @ torch.ones(5), "cannot capture"),
    ],
)
def test_load_model_rejects_unsupported_source(function, message, capfd):
    with pytest.raises(pc.ModelError, match=message):
        pc.load_model(function, example=torch.ones(3))
    assert capfd.readouterr().err == ""


def test_taylor_names_module_at_singularity():
    class Norm(nn.Module):
        def forward(self, x):
            return x.norm()

    with pytest.raises(pc.SingularityError, match="Norm '1'"):
        pc.taylor(nn.Sequential(nn.Identity(), Norm()), at=[0.0, 0.0], order=2)


def test_load_model_models_softplus_threshold():
    softplus, above = nn.Softplus(2), np.nextafter(10, 11)
    model = pc.load_model(softplus, example=torch.zeros(1, dtype=torch.float64))
    points = np.array([[-3.0], [9.9], [10.0], [above], [11.0]])
    np.testing.assert_allclose(model(points), softplus(torch.tensor(points)), rtol=1e-15)
    assert pc.taylor(model, at=[10.5], order=3).coefficients.ravel().tolist() == [10.5, 1, 0, 0]
    line = pc.variables(1)[0]  # the smooth function is 3.8e-10 above it at 10.5
    assert np.max(pc.certify(model, line, pc.Box([10.5], [11]))) < 1e-12
    assert np.max(pc.certify(model, line, pc.Box([10], [11]))) > np.exp(-20) / 2.001


def test_bounds_are_finite_with_attention_masks():
    def masked(x):
        logits = (x.masked_fill(torch.tensor([False, True, False]), -torch.inf) + x) / 2
        return torch.cat([logits.softmax(0), logits.log_softmax(0)[::2], logits.logsumexp(0, True)])

    point = np.array([0.3, 5.0, -0.2])
    model = pc.load_model(masked, example=torch.tensor(point))
    assert_same_series(model, masked, point, order=1)
    outputs = pc.bounds(model, pc.Box(point - 0.01, point + 0.01))
    assert (outputs.upper - outputs.lower < 0.03).all()


def test_load_model_reads_distribution_mean_and_rejects_nan_weights():
    linear = nn.Linear(2, 1)
    policy = Using(linear, lambda m, x: torch.distributions.Normal(m(x), 1.0).mean)
    assert pc.load_model(policy, example=torch.zeros(2))([0, 0]) == linear.bias.item()
    assert torch.distributions.Distribution._validate_args
    linear.weight.data[0, 0] = torch.nan
    with pytest.raises(pc.ModelError, match="'weight' hold NaN"):
        pc.load_model(linear)


class Scratch(nn.Module):
    """Writes to a buffer. With `is_read`, the previous content matters, but only above 3."""

    def __init__(self, is_read):
        super().__init__()
        self.register_buffer("peak", torch.zeros(1))
        self.is_read = is_read

    def forward(self, x):
        self.peak.copy_(torch.maximum(self.peak, x - 3) if self.is_read else x)
        return self.peak * 2


def swallow_branch(x):
    try:
        if x.sum() > 5:
            return x * 0
    except Exception:
        pass
    return x


def swallow_numpy(x):
    with contextlib.suppress(RuntimeError):
        x = torch.tensor(np.minimum(x.numpy(), 5))
    return x


def write_half(x):
    y = torch.zeros(1, dtype=torch.half)
    y[:] = x
    return y.float()


def autocast(x):
    with torch.autocast("cpu"):
        return (x[None] @ torch.ones(1, 1)).float()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x > 5).to(torch.uint8) - (x > 2).to(torch.uint8), "wrap around"),
        (lambda x: (x > 2).to(torch.int8) * 100 * 2, "wrap around"),
        (lambda x: -(x > 2).byte(), "wrap around"),
        (lambda x: ((x > 2).long() * 300).to(torch.uint8), "wrap around"),
        (lambda x: ((x > 2).long() * 2) & (x > 2).long(), "bitwise"),
        (lambda x: (x * 0.1).sum(dtype=torch.int64), "truncates"),
        (lambda x: x.bfloat16().float(), "narrowing cast to bfloat16"),
        (lambda x: x.half().double(), "narrowing cast to float16"),
        (write_half, "narrowing cast to float16"),
        (autocast, "narrowing cast to bfloat16"),
        (lambda x: torch.nan_to_num((3 - x).sqrt(), 100), "NaN"),
        (lambda x: torch.where((1 / (x - 3)).isinf(), 0, x), "NaN"),
        (lambda x: torch.fmax((3 - x).log(), x), "NaN"),
        (lambda x: x * (torch.ones(1) + 1e-9 > 1), "real arithmetic"),
        (swallow_branch, "catches an exception"),
        (swallow_numpy, "catches an exception"),
        (Scratch(True), "keeps state: it writes to 'peak'"),
    ],
)
def test_load_model_rejects_unmodelled_torch(function, message):
    with pytest.raises(pc.UnsupportedError, match=message):
        pc.load_model(function, example=torch.zeros(1))


def test_load_model_accepts_exact_casts_and_decided_nan_tests():
    def function(x):
        moved = x.to("cpu") + torch.ones(1).to(x.device) + x.to("cpu", non_blocking=True, copy=True)
        levels = (x > 5).to(torch.int8) - (x > 2).to(torch.int8)
        weights = torch.cat([x, -x]).softmax(0).nan_to_num()
        return [
            moved,
            levels,
            weights,
            x.double().float(),
            x.sinc(),
            torch.cat([x, 3 - x]).argmax(),
        ]

    model = pc.load_model(function, example=torch.zeros(1))
    for value in (0.0, 4.0, 6.0):
        expected = np.concatenate(function(torch.tensor([value])), axis=None)
        np.testing.assert_allclose(model([value]), expected, atol=1e-6)
    assert pc.load_model(Scratch(False), example=torch.zeros(1))([4]) == 8


def test_load_model_keeps_computed_exponent_exact():
    model = pc.load_model(lambda x: x ** (torch.ones(1) / 3), example=torch.ones(1))
    assert model([1e9])[0] == pytest.approx(1000, 1e-14)

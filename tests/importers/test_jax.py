"""JAX functions, and Flax and Equinox modules, against JAX's own values and derivatives."""
# ruff: noqa: E501

import numpy as np
import pytest

import polycast as pc
from polycast.graph.nodes import Elementwise
from polycast.importers import check_source

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402
from jax import lax, nn  # noqa: E402

POINTS = np.random.default_rng(0).uniform(-1, 1, (3, 4))
W = np.random.default_rng(1).normal(size=(4, 4))


@jax.custom_jvp
def wrong_slope(x):
    return jnp.sin(x)


wrong_slope.defjvp(lambda primals, tangents: (wrong_slope(*primals), 0 * tangents[0]))


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (cotangent,))


def apply_elementwise(x):
    functions = [
        nn.relu, nn.softplus, nn.gelu, nn.elu, nn.selu, nn.celu, nn.silu, nn.mish, nn.leaky_relu, nn.hard_tanh,
        nn.log_sigmoid, nn.soft_sign, nn.softmax, nn.log_softmax, nn.logsumexp, nn.standardize, jnp.arctanh,
        jnp.sinc, jnp.exp2, jnp.var, jnp.sort, jnp.argmax, jnp.cumsum, lax.cumlogsumexp, jnp.linalg.norm,
    ]  # fmt: skip
    return [f(x) for f in functions] + [
        nn.leaky_relu(x, 0.3), nn.elu(x, 2.0), nn.gelu(x, False), nn.softmax(x, where=np.arange(4) > 0),
        nn.logsumexp(x.reshape(2, 2), 0, b=2.0), jnp.logaddexp(x, 1.0), (x + 2) ** 1.5, x**3, jnp.clip(x, 0, 0.5),
        jnp.arctan2(x, 2), (x > 0).sum() * x, jnp.nan_to_num(x), lax.cumprod(x, reverse=True),
    ]  # fmt: skip


def rearrange(x):
    m = x.reshape(2, 2)
    return [
        x[jnp.array([3, 0])], x[::-2], m[:, 1], x.at[1].set(2.0), x.at[jnp.array([1, 1, 9])].add(x[:3]), jnp.diag(x),
        lax.pad(x, 1.0, [(2, -1, 1)]), jnp.roll(x, 1), jnp.tile(x, 2), jnp.array([x[0], 1.0]), *jnp.split(x, 2), *x,
        jnp.einsum("ij,kj->ki", m, m), jnp.cross(x[:3], x[1:]), jnp.linalg.solve(m + 3 * jnp.eye(2), x[:2]),
        jnp.linalg.inv(m + 3 * jnp.eye(2)), jnp.linalg.det(m), lax.dynamic_update_slice(x, x[:2], (1,)),
    ]  # fmt: skip


def transform(x):
    step = jax.jit(lambda h, u: (jnp.tanh(W @ h + u), h.sum()))
    return [
        *lax.scan(step, x, x), *lax.scan(step, x, W, reverse=True), jax.vmap(lambda a, b: a @ b)(W * x, W + x),
        lax.fori_loop(0, 3, lambda i, c: c * x[i], 1.0), lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] ** 2), (0, x))[1],
        lax.cond(x[0] > 0, jnp.sin, jnp.cos, x), lax.switch(jnp.argmax(x[:3]), [jnp.sin, jnp.cos, jnp.exp], x),
        jax.vmap(nn.softmax, 1)(W * x), jax.vmap(jnp.linalg.solve)(W.reshape(4, 2, 2) * x[0], W[:, :2]),
        jax.checkpoint(jnp.sin)(x), wrong_slope(x), doubled(x), jax.grad(lambda y: jnp.tanh(W @ y).sum())(x),
    ]  # fmt: skip


def assert_like_jax(function, tolerance=1e-12):
    model = pc.load_model(function, example=POINTS[0])
    for point in POINTS:
        expected = np.concatenate(jax.tree.leaves(function(jnp.asarray(point))), axis=None)
        np.testing.assert_allclose(model(point), expected, rtol=tolerance, atol=tolerance)
    return model


@pytest.mark.parametrize("function", [apply_elementwise, rearrange, transform])
def test_load_model_matches_jax_in_float64(function):
    with jax.enable_x64():
        assert_like_jax(jax.jit(function))


def test_taylor_matches_jax_hessian_and_ignores_custom_derivative():
    def network(x, activation):
        return nn.softmax(activation(W @ nn.softplus(x)))[0]

    with jax.enable_x64():
        p = pc.taylor(lambda x: network(x, wrong_slope), at=POINTS[0], order=2)
        hessian = jax.jit(jax.hessian(lambda x: network(x, jnp.sin)))(POINTS[0])
    assert p.coefficient((1, 1, 0, 0))[0] == pytest.approx(float(hessian[0, 1]), 1e-12)


def test_load_model_keeps_library_activations_whole():
    with jax.enable_x64(False):
        model = pc.load_model(
            lambda x: nn.softplus(nn.elu(nn.leaky_relu(x, 0.25))), example=POINTS[0]
        )
    functions = [node.function for node in model.graph.nodes if isinstance(node, Elementwise)]
    assert [f.name for f in functions] == ["leaky_relu", "elu", "softplus"]
    assert len(model.graph.nodes) == 4 and model.input_dtype == np.float32


def test_load_model_rejects_numpy_index_that_jax_would_clamp():
    with pytest.raises(pc.ModelError, match="IndexError"):
        pc.load_model(lambda x: x[5], example=np.zeros(2))


def test_load_model_matches_equinox():
    eqx = pytest.importorskip("equinox")
    key = jax.random.key(0)
    mlp = eqx.nn.MLP(4, 4, 5, 1, nn.tanh, key=key)
    check_source(assert_like_jax(mlp, 1e-5), -np.ones(4), np.ones(4))
    cell, norm = eqx.nn.GRUCell(4, 4, key=key), eqx.nn.LayerNorm(4)
    assert_like_jax(jax.jit(lambda x: norm(cell(x, mlp(x)))), 1e-5)


def test_load_model_matches_flax():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    linear = nnx.Linear(4, 2, rngs=rngs)
    assert_like_jax(linear, 1e-5)
    layers = [
        nnx.Conv(2, 2, (2,), rngs=rngs), nnx.ConvTranspose(2, 2, (2,), 2, rngs=rngs), lambda x: nnx.max_pool(x, (2,)),
        lambda x: nnx.avg_pool(x, (2,), padding="SAME"), nnx.MultiHeadAttention(1, 2, decode=False, rngs=rngs),
    ]  # fmt: skip
    network = nnx.Sequential(*layers)
    assert_like_jax(jax.jit(lambda x: network(x.reshape(1, 2, 2))), 1e-5)


def test_load_model_takes_several_arguments_and_indexed_updates():
    def plant(x, u):
        return {"slope": x.at[1].add(u[0]), "energy": x @ x}

    model = pc.load_model(plant, example=(np.zeros(2), np.zeros(1)), fixed={"u": 0.5})
    assert [port.name for port in model.outputs] == ["slope", "energy"]
    assert model([1, 2]).tolist() == [1, 2.5, 5]


def swallow_branch(x):
    try:
        if x[0] > 5:
            return jnp.zeros(4)
    except Exception:
        pass
    return jnp.sin(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.floor(x) + lax.lgamma(x), "floor, lgamma"),
        (lambda x: jnp.sin(x) if x[0] > 0 else jnp.cos(x), "jnp.where"),
        (swallow_branch, "catches an exception"),
        (lambda x: jnp.asarray(x).astype(jnp.bfloat16).astype(float), "narrowing cast"),
        (lambda x: jnp.asarray(x).astype(int) * 1.0, "truncates"),
        (lambda x: jnp.uint8(x > 5) - jnp.uint8(x > 2), "wrap around"),
        (lambda x: jnp.where(jnp.isnan(jnp.sqrt(x)), 100, x), "NaN"),
        (lambda x: jnp.asarray(x)[jnp.argmax(x)], "index that depends"),
        (lambda x: lax.while_loop(lambda y: y[0] < 1, lambda y: y + 1, x), "condition that depends"),
        (lambda x: x + jax.random.normal(jax.random.key(0), (4,)), "random"),
        (lambda x: jnp.sin(x) * np.random.default_rng().normal(), "random"),
    ],
)  # fmt: skip
def test_load_model_rejects_unmodelled_jax(function, message):
    with pytest.raises(pc.UnsupportedError, match=message):
        pc.load_model(function, example=np.ones(4))

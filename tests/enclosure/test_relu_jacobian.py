import numpy as np
import pytest
from networks import make_dense_model, make_random_layers

import polycast as pc
from polycast.enclosure.relu_jacobian import enclose_relu_jacobian, extract_relu_layers


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
@pytest.mark.parametrize("seed", range(6))
def test_enclose_relu_jacobian_contains_sampled_jacobians(seed, activation):
    rng = np.random.default_rng(seed)
    model = make_dense_model(make_random_layers([3, *[7] * (1 + seed % 3), 2], seed), activation)
    centers, radii = rng.normal(size=(40, 3)), 10 ** rng.uniform(-3, 0, (40, 1)) * [1, 0, 1]
    layers, variables = extract_relu_layers(model.graph), np.array([0, 2])
    signs = np.zeros((40, 21), np.int8)
    matrices, *_ = enclose_relu_jacobian(layers, centers - radii, centers + radii, variables, signs)
    points = centers + radii * rng.uniform(-1, 1, (200, 40, 3))
    jacobians = pc.build_jacobian(model, [0, 2])(points.reshape(-1, 3)).reshape(200, 40, 2, 2)
    for direction in rng.normal(size=(10, 2, 2)):  # the support function of the zonotopes
        reach = np.abs(np.tensordot(matrices.generators, direction)).sum(axis=1)
        reach += np.tensordot(matrices.radius, np.abs(direction))
        assert (np.abs(np.tensordot(jacobians - matrices.center, direction)) <= reach).all()

"""Linear models, perceptrons and one hidden layer, by L-BFGS with a validated weight decay."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import optimize, special

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError
from polycast.machines.form import Matrix, is_sparse
from polycast.native.threads import run_tasks
from polycast.parallel.libraries import limit_blas_threads

FOLD_COUNT = 3
MIN_SINGLE_SPLIT_ROWS = 10_000  # from here on, one tenth held out validates well enough
BATCH_VALUES = 2**16  # rows × units held at once
TASK_COUNT = (
    4  # of the batches, for threads; a fixed number, so that the sums do not depend on those
)
MAX_PARAMETERS = 50_000_000

type Batch = tuple[Matrix, Matrix, Floats]  # rows, their transpose, and targets


@dataclass(frozen=True)
class Network:
    """`units` tanh units and a linear output; with no units, a linear model.

    With `squash`, the outputs pass through tanh. Targets are (n, outputs) values, or for
    `classes` zeros and ones: one column for two classes, else one for each.
    """

    n_inputs: int
    units: int
    n_outputs: int
    classes: bool
    squash: bool = False

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Each layer's matrix, whose last row is its bias."""
        if not self.units:
            return [(self.n_inputs + 1, self.n_outputs)]
        return [(self.n_inputs + 1, self.units), (self.units + 1, self.n_outputs)]

    def unpack_layers(self, flat: Floats) -> list[Floats]:
        split = self.shapes[0][0] * self.shapes[0][1]
        return [
            p.reshape(s) for p, s in zip((flat[:split], flat[split:]), self.shapes, strict=False)
        ]

    def initialize_parameters(self, entries_per_row: float, rng: Generator) -> Floats:
        size = sum(a * b for a, b in self.shapes)
        if size > MAX_PARAMETERS:
            raise TooLargeError(
                f"The model would have {size:,} parameters, past the limit of "
                f"{MAX_PARAMETERS:,}. Use fewer units or features."
            )
        flat = np.zeros(size)
        if self.units:
            for layer, fan_in in zip(
                self.unpack_layers(flat), (entries_per_row, self.units), strict=True
            ):
                layer[:] = rng.standard_normal(layer.shape) / np.sqrt(1 + fan_in)
        return flat

    def split_batches(self, rows: Matrix, target: Floats) -> list[Batch]:
        """Split the rows into parts that keep the units' values in cache."""
        step = BATCH_VALUES // max(self.units, self.n_outputs)
        if is_sparse(rows):  # each batch costs a dense gradient
            step = max(step, min(self.n_inputs, 4 * step))
        else:
            step = min(step, 4 * BATCH_VALUES // self.n_inputs)
        step = max(step, 64)
        parts = [slice(start, start + step) for start in range(0, len(target), step)]
        return [(x := rows[part], x.T, target[part]) for part in parts]

    def compute_loss(
        self, flat: Floats, batches: list[Batch], decay: float
    ) -> tuple[float, Floats]:
        """Compute the summed loss plus decay/2 · |weights|², and its gradient."""
        weights = flat.copy()
        for layer in self.unpack_layers(weights):
            layer[-1] = 0
        task_count = min(TASK_COUNT, len(batches))
        totals, gradients = np.zeros(task_count), np.zeros((task_count, len(flat)))

        def add(k: int) -> None:
            totals[k] = self._add_gradient(gradients[k], flat, batches[k::task_count])

        run_tasks(add, task_count)
        loss = float(totals.sum() + decay * (weights @ weights) / 2)
        return loss, gradients.sum(axis=0) + decay * weights

    def _add_gradient(self, gradient: Floats, flat: Floats, batches: list[Batch]) -> float:
        """Add the gradient of these batches' loss, and return the loss."""
        layers, gradients, total = self.unpack_layers(flat), self.unpack_layers(gradient), 0.0
        for rows, transposed, target in batches:
            scores = rows @ layers[0][:-1] + layers[0][-1]
            if self.units:
                hidden = np.tanh(scores, out=scores)
                scores = hidden @ layers[1][:-1] + layers[1][-1]
            part, error = self._compute_output_loss(scores, target)
            total += part
            if self.units:
                gradients[1][:-1] += hidden.T @ error
                gradients[1][-1] += error.sum(axis=0)
                hidden *= hidden
                error = np.dot(error, layers[1][:-1].T)
                error *= np.subtract(1, hidden, out=hidden)
            gradients[0][:-1] += transposed @ error
            gradients[0][-1] += np.ones(len(error)) @ error
        return total

    def _compute_output_loss(self, scores: Floats, target: Floats) -> tuple[float, Floats]:
        """Compute the loss of these scores, and its gradient in them."""
        if not self.classes:
            values = np.tanh(scores) if self.squash else scores
            error = values - target
            slope = error * (1 - values**2) if self.squash else error
            return float(np.vdot(error, error)) / 2, slope
        if self.n_outputs == 1:
            total = float(np.logaddexp(0, scores).sum() - np.vdot(scores, target))
            return total, special.expit(scores) - target
        scores -= scores.max(axis=1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        return -float(np.vdot(scores, target)), np.exp(scores) - target

    def minimize_loss(
        self, flat: Floats, batches: list[Batch], decay: float, steps: int, tolerance: float = 1e-9
    ) -> Floats:
        options = {"maxiter": steps, "ftol": tolerance, "gtol": tolerance}
        solution: Floats = optimize.minimize(
            self.compute_loss, flat, (batches, decay), "L-BFGS-B", jac=True, options=options
        ).x
        return solution


def split_folds(n_rows: int, rng: Generator) -> list[tuple[Indices, Indices]]:
    """List the (training, validation) rows of each fold."""
    shuffled = rng.permutation(n_rows)
    if n_rows >= MIN_SINGLE_SPLIT_ROWS:
        return [(shuffled[n_rows // 10 :], shuffled[: n_rows // 10])]
    parts = np.array_split(shuffled, min(FOLD_COUNT, n_rows))
    return [(np.setdiff1d(shuffled, validation), validation) for validation in parts]


@limit_blas_threads()  # NumPy's and SciPy's thread pools would spin against each other
def train_network(
    network: Network, rows: Matrix, target: Floats, steps: int | None, rng: Generator
) -> list[list[Floats]]:
    """Train the networks to average, at the decay with the least held-out loss.

    The decay falls until the held-out loss stops improving; each fit starts from the one before.
    A linear model is then fitted to all the rows. Networks with units do better as the average
    of those of the folds, each trained on for a while on all the rows.
    """
    n, steps = len(target), steps or (100 if network.units else 300)
    splits = [
        [network.split_batches(rows[p], target[p]) for p in fold] for fold in split_folds(n, rng)
    ]
    entries = rows.size / n  # a sparse array's size counts its non-zeros
    fits = [network.initialize_parameters(entries, rng) for _ in splits]
    decays = np.logspace(0.5, -4, 10) if network.units else np.logspace(3, -5, 17)
    best_loss, best_decay, best_fits, worse_count = np.inf, decays[0], fits, 0
    for index, decay in enumerate(decays):
        progress.report_progress("Choosing the weight decay", index / len(decays))
        if network.units:  # a strong decay drives units to 0, so perturb them
            fits = [fit + network.initialize_parameters(entries, rng) / 3 for fit in fits]
        fits = [
            network.minimize_loss(f, s[0], decay, steps) for f, s in zip(fits, splits, strict=True)
        ]
        loss = sum(network.compute_loss(f, s[1], 0.0)[0] for f, s in zip(fits, splits, strict=True))
        worse_count = worse_count + 1 if loss > best_loss * 1.02 else 0
        if loss < best_loss:
            best_loss, best_decay, best_fits = loss, decay, fits
        if worse_count == 2:
            break
    all_batches = network.split_batches(rows, target)
    return [
        network.unpack_layers(network.minimize_loss(fit, all_batches, best_decay, 2 * steps))
        for fit in (best_fits if network.units else best_fits[:1])
    ]

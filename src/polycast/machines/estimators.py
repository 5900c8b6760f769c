"""Polynomial machines that learn, as scikit-learn estimators."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets

from polycast.base.arrays import Floats, as_floats, as_number
from polycast.base.errors import InputError, TooLargeError
from polycast.graph.model import Model
from polycast.machines.encoding import as_labels
from polycast.machines.estimator_base import PolynomialMachine, Rows
from polycast.machines.selection import expand_class_scores
from polycast.tracing.activations import softmax

MAX_CLASSES = 1000


class PolynomialMachineRegressor(RegressorMixin, PolynomialMachine):  # type: ignore[misc]
    """A regressor y = ψ(w)·κ(x), with regularisation that needs no tuning.

    It takes arrays, sparse matrices, data frames and dictionaries of columns. Text columns are
    categories, and cells of dense data may be missing.

    Parameters
    ----------
    reconciliation : {"fm", "linear", "polynomial", "mvm", "perceptron", "network", "auto"}
        A factorization machine, a linear model, a full polynomial, a multi-view machine, one
        sigmoid unit, one hidden layer, or whichever has the least cross-validation loss.
    degree : int
        The highest order of "polynomial" and "fm".
    rank : int
        The length of each feature's factor in "fm" and "mvm".
    units : int
        The hidden units in each of the networks that "network" averages.
    views : int or list of lists of columns, optional
        For "mvm": the views, or a number of equal blocks; by default `degree` blocks.
    n_iter : int, optional
        Gibbs sweeps, or L-BFGS steps for each weight decay; by default set by the data's size.
    categorical : list of columns, optional
        Columns of numbers to treat as categories.
    handle_unknown : {"error", "ignore"}
        What to do with a category that training did not see.
    random_state : int or numpy.random.RandomState

    Attributes
    ----------
    form_ : Form
        The trained machine, over the encoded features.
    reconciliation_ : str
    losses_ : dict
        For "auto", the held-out loss of each reconciliation.

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> X = np.random.default_rng(0).standard_normal((200, 3))
    >>> y = X[:, 0] * X[:, 1] + X[:, 2] ** 2
    >>> round(pc.PolynomialMachineRegressor().fit(X, y).score(X, y), 2)
    1.0
    """

    kind = "regressor"

    def _encode_target(self, y: Any) -> tuple[NDArray[Any], int]:
        return as_floats(y, "A regressor's targets (for labels, use the classifier)"), 0

    def _get_score_names(self) -> list[str]:
        return [self.target_name_]

    def predict(self, X: Rows) -> Floats:
        """Predict the target of each row."""
        return self._compute_scores(X)[:, 0]

    def predict_interval(self, X: Rows, coverage: float = 0.9) -> Floats:
        """Predict an interval for a new observation at each row, from the posterior draws.

        It is the normal interval whose variance is that of the draws' predictions plus that of
        the noise, so it assumes noise of one size everywhere.

        Parameters
        ----------
        X : table of rows
        coverage : float
            The probability that the interval holds the observation.

        Returns
        -------
        ndarray of shape (rows, 2)
            The lower and upper ends.

        Raises
        ------
        InputError
            Unless the machine is an "fm" or an "mvm".
        """
        if not 0 < (coverage := as_number(coverage, "coverage")) < 1:
            raise InputError(f"coverage must be between 0 and 1; got {coverage}.")
        form = self._get_fitted_form()
        if form.posterior is None:
            raise InputError(
                'This machine holds no posterior draws. Train it with reconciliation="fm" or "mvm".'
            )
        draws = form.separate_draws()(self._transform_rows(X))
        deviation = np.sqrt(draws.var(axis=1) + np.mean(form.posterior["noise"] ** 2))
        radius = special.ndtri((1 + coverage) / 2) * deviation
        return np.asarray(draws.mean(axis=1)[:, None] + np.outer(radius, [-1, 1]))

    @property
    def interaction_order(self) -> int:
        """The most features that one term can hold."""
        return self._get_fitted_form().interaction_order

    def to_model(self) -> Model:
        """Return the machine as a model of its encoded features."""
        return self._get_fitted_form().to_model()


class PolynomialMachineClassifier(ClassifierMixin, PolynomialMachine):  # type: ignore[misc]
    """A classifier with a score ψ(w)·κ(x) for each class, whose softmax gives the probabilities.

    Two classes have one score, the log-odds of the second. The parameters and attributes are those
    of `PolynomialMachineRegressor`, and `classes_`.

    Examples
    --------
    >>> import polycast as pc
    >>> X = {"left": ["on", "on", "off", "off"] * 10, "right": ["on", "off"] * 20}
    >>> machine = pc.PolynomialMachineClassifier().fit(X, ["dark", "lit", "lit", "dark"] * 10)
    >>> machine.predict({"left": ["on"], "right": ["off"]}).tolist()
    ['lit']
    """

    kind = "classifier"

    def _encode_target(self, y: Any) -> tuple[NDArray[Any], int]:
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("The targets hold only one class. Give rows of at least two.")
        if len(self.classes_) > MAX_CLASSES:
            raise TooLargeError(
                f"The targets hold {len(self.classes_):,} classes, past the limit of "
                f"{MAX_CLASSES:,}. Check the target column, or use the regressor."
            )
        return numbers, len(self.classes_)

    def _get_score_names(self) -> list[str]:
        return [str(label) for label in self.classes_.tolist()[len(self.classes_) == 2 :]]

    def decision_function(self, X: Rows) -> Floats:
        """Compute the (rows, classes) scores, or (rows,) for two classes."""
        scores = self._compute_scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict_proba(self, X: Rows) -> Floats:
        """Compute the (rows, classes) probabilities."""
        return np.asarray(softmax(expand_class_scores(self._compute_scores(X))))

    def predict(self, X: Rows) -> NDArray[Any]:
        """Predict the most probable class of each row."""
        best = expand_class_scores(self._compute_scores(X)).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def to_model(self) -> Model:
        """Return the probabilities as a model, with an output named after each class."""
        return self._get_fitted_form().to_model(
            lambda scores: softmax(expand_class_scores(scores)),
            [str(label) for label in self.classes_],
        )

    def _restore_target(self, fields: Mapping[str, Any]) -> Self:
        self.classes_ = as_labels(fields["classes"], min_count=2)
        return super()._restore_target(fields)

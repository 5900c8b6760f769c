"""A tree ensemble as a game: which of its outputs is explained, and under which names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polycast.base.arrays import Floats, as_names
from polycast.base.errors import TooLargeError, UnsupportedError
from polycast.base.names import get_labels
from polycast.importers.rows import RowCodec
from polycast.importers.trees.ensemble import LINKS, TreeEnsemble
from polycast.interactions.default_corners import require_binary_training, require_binary_values
from polycast.interactions.games import (
    Game,
    Mixtures,
    Request,
    infer_input_names,
    read_mixtures,
    select_outputs,
)
from polycast.polynomial.terms import check_subset_count


@dataclass(frozen=True)
class TreeFunction:
    """Output j is `link` of signs[j] · margin[sources[j]] + offsets[j]."""

    ensemble: TreeEnsemble
    codec: RowCodec
    link: str
    sources: Sequence[int]
    signs: Sequence[float]
    offsets: Sequence[float]

    def __call__(self, values: Floats) -> Floats:
        margin = self.ensemble.compute_margin(self.ensemble.encode_rows(values, self.codec))
        return LINKS[self.link](self.map_margin(margin) + self.offsets)

    def map_margin(self, margin: Floats) -> Floats:
        return np.asarray(margin[..., self.sources] * self.signs)


def build_tree_game(source: Any, ensemble: TreeEnsemble, request: Request) -> Game:
    """Set up the game. Its polynomial is sparse if its `TreeFunction` has the identity link."""
    if request.has_default_corners:
        _require_binary_splits(source, ensemble)
    fitted = _respell_names(ensemble, request)
    names = infer_input_names(fitted, ensemble.count_inputs(), request)
    mixtures = read_mixtures(RowCodec(names, fitted), request)

    classes, count = ensemble.classes, len(ensemble.bias)
    is_margin = ensemble.link != "identity" and _is_margin_requested(source, request, mixtures)
    if not is_margin and ensemble.link is None:
        raise UnsupportedError(
            "This model's prediction is not a known function of its margin. Give scale='margin'."
        )
    link = "identity" if is_margin else str(ensemble.link)
    sources, signs, offsets = list(range(count)), [1.0] * count, [0.0] * count
    if classes is not None and (len(classes), count) == (2, 1):  # one score, for the second class
        is_single = is_margin or (hasattr(source, "predict") and not hasattr(source, "classes_"))
        if is_single and request.outputs is None:
            classes = classes[1:]
        else:
            sources, signs, offsets = [0, 0], [-1.0, 1.0], [float(ensemble.link == "identity"), 0.0]
    names = as_names(classes if len(classes or ()) == len(sources) else None, len(sources), "y")
    outputs = select_outputs(request.outputs, names)
    scale = "margin" if is_margin else "prediction" if classes is None else "probability"
    output_names = tuple(f"margin({names[j]})" if is_margin else names[j] for j in outputs)
    function = TreeFunction(ensemble, mixtures.codec, link, sources, signs, offsets)
    return Game(function, mixtures, len(sources), outputs, output_names, scale)


def _is_margin_requested(source: object, request: Request, mixtures: Mixtures) -> bool:
    """By default an estimator's prediction is explained, if its corners can be enumerated."""
    if request.scale is not None:
        return request.scale == "margin"
    if not hasattr(source, "predict") or mixtures.is_batch or len(mixtures.background) > 1:
        return True
    width = len(mixtures.varied)
    try:
        check_subset_count(width, width if request.max_order is None else request.max_order)
    except TooLargeError:
        return request.budget is None
    return False


def _respell_names(ensemble: TreeEnsemble, request: Request) -> list[str] | None:
    """Undo LightGBM's replacement of spaces by underscores, where the rows show the original."""
    if ensemble.input_names is None:
        return None
    labels = get_labels(request.at) or get_labels(request.baseline) or ()
    spellings = {
        label.replace(" ", "_"): label for label in labels if ensemble.library == "LightGBM"
    }
    return [name if name in labels else spellings.get(name, name) for name in ensemble.input_names]


def _require_binary_splits(source: object, ensemble: TreeEnsemble) -> None:
    if ensemble.transform is not None and hasattr(source, "get_params"):
        require_binary_training(source)
        return
    nodes = ensemble.nodes
    thresholds = nodes.thresholds[(nodes.children[:, 0] >= 0) & ~np.isnan(nodes.thresholds)]
    labels = [label for labels in ensemble.rules.categories.values() for label in labels]
    require_binary_values([*labels, *np.unique(np.r_[thresholds, nodes.members]).tolist()])

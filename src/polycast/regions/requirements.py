"""Requirements that a user writes, such as "y0 <= 3.99", as a property."""

from collections.abc import Sequence
from fractions import Fraction

from polycast.base.errors import InputError
from polycast.files.properties import (
    Conjunction,
    Direction,
    Offset,
    Property,
    build_cases,
    build_inequality,
    intersect,
)
from polycast.graph.model import Model
from polycast.graph.nodes import Graph
from polycast.polynomial.box import Box, as_box
from polycast.tracing.expressions import (
    Expression,
    Relation,
    evaluate_expression,
    get_affine_form,
    index_variables,
    parse_relations,
)
from polycast.tracing.tensor import create_input_tensors, finish_graph

type Texts = str | Sequence[str]


def build_property(
    model: Model, boxes: Sequence[Box], requirements: Texts | Box, assumptions: Texts
) -> tuple[Graph, Property]:
    """Return the property that is violated where all `assumptions` hold and a requirement fails.

    The graph is the model's, with one more output for each relation that is not linear.
    """
    reader = _RelationReader(model)
    assumed: list[Conjunction] = [{}]
    for relation in reader.parse_texts(assumptions, "assumptions"):
        for claim in reader.expand(relation, is_negated=False):
            assumed = [intersect(a, b) for a in assumed for b in claim]
    if isinstance(requirements, Box):
        limits = as_box(requirements, model.output_names, "requirements")
        failures = [
            {Direction((), ((j, -sign),)): Offset(sign * Fraction(end), False)}
            for sign, ends in ((1, limits.lower), (-1, limits.upper))
            for j, end in enumerate(ends.tolist())
        ]
    else:
        relations = reader.parse_texts(requirements, "requirements")
        if not relations:
            raise InputError('requirements is empty. Give at least one, such as "y0 <= 1".')
        claims = (claim for relation in relations for claim in reader.expand(relation, True))
        failures = [conjunction for claim in claims for conjunction in claim]
    domain = [intersect(_describe_box(box), a) for box in boxes for a in assumed]
    if not build_cases(domain, model.n_inputs):
        raise InputError(f"No point of the box meets assumptions={assumptions!r}. Correct them.")
    union = (intersect(dict(part), failure) for part in domain for failure in failures)
    return reader.build_graph(), Property(build_cases(union, model.n_inputs))


def _describe_box(box: Box) -> Conjunction:
    return {
        Direction(((i, sign),), ()): Offset(-sign * Fraction(end), True)
        for sign, ends in ((1, box.lower), (-1, box.upper))
        for i, end in enumerate(ends.tolist())
    }


class _RelationReader:
    """Variables 0 to n - 1 are the model's inputs, and the outputs follow."""

    def __init__(self, model: Model) -> None:
        self.model, self.nonlinear_margins = model, list[Expression]()
        inputs = index_variables(model.input_names, prefix="x")
        outputs = index_variables(model.output_names, prefix="y")
        # A name that an input and an output share is ambiguous, and is left out.
        self.variables = {name: i for name, i in inputs.items() if name not in outputs}
        self.variables |= {
            name: model.n_inputs + j for name, j in outputs.items() if name not in inputs
        }

    def parse_texts(self, texts: Texts, parameter: str) -> list[Relation]:
        entries = [texts] if isinstance(texts, str) else texts
        if not isinstance(entries, list | tuple) or not all(isinstance(x, str) for x in entries):
            raise InputError(
                f'{parameter} must be text such as "y0 <= 1", or a list; got {texts!r:.60}.'
            )
        return [relation for text in entries for relation in parse_relations(text, self.variables)]

    def expand(self, relation: Relation, is_negated: bool) -> list[list[Conjunction]]:
        """Return the inequalities that the relation joins by `and`, or their negations."""
        n = self.model.n_inputs
        form = get_affine_form(relation.margin, n + self.model.n_outputs)
        if form is None:
            weights = {n + self.model.n_outputs + len(self.nonlinear_margins): Fraction(1)}
            constant = Fraction(0)
            self.nonlinear_margins.append(relation.margin)
        else:
            weights, constant = {i: weight for i, weight in enumerate(form[0]) if weight}, form[1]
        try:
            if list(map(abs, weights.values())) == [1]:  # a float, so that a clip at 0.1 meets it
                constant = Fraction(float(constant))
            signs = (1, -1) if relation.operator == "=" else (-1 if is_negated else 1,)
            return [
                build_inequality(
                    {i: sign * weight for i, weight in weights.items() if i < n},
                    {i - n: sign * weight for i, weight in weights.items() if i >= n},
                    sign * constant,
                    is_closed=(relation.operator != ">") != is_negated,
                )
                for sign in signs
            ]
        except (ValueError, OverflowError) as error:
            raise InputError(f"Cannot use {relation.text!r:.80}: {error}. Rescale it.") from error

    def build_graph(self) -> Graph:
        if not self.nonlinear_margins:
            return self.model.graph
        (x,) = create_input_tensors([(self.model.n_inputs,)])
        y = self.model(x)
        margins = [evaluate_expression(margin, [*x, *y]) for margin in self.nonlinear_margins]
        return finish_graph(x.builder, [y, *margins])

"""Print docs/reference/operators.md: python -m polycast.importers.onnx.table"""

from collections import defaultdict

from polycast.importers.onnx import NEWEST_OPSETS
from polycast.importers.onnx.control import CONTROL_FLOW
from polycast.importers.onnx.interpreter import RANDOM_OPERATORS
from polycast.importers.onnx.registry import OPERATORS

_PAGE = """# ONNX operators

<!-- Written by: python -m polycast.importers.onnx.table > docs/reference/operators.md -->

Opsets 6 to {newest} are read. One error lists every unsupported operator that the selected outputs
need. Shapes and axes may be computed in the model, but must not depend on its inputs. An unknown
attribute is refused.

| family | operators |
|---|---|
{families}
| Control flow, on conditions that do not depend on the input | {control} |

A model's own functions are expanded, and so is every operator that the standard defines as a
function of those above, such as Attention.

These are random, and so are refused: {random}.

## Restrictions

| operator | restriction |
|---|---|
{notes}
"""


def format_operator_page() -> str:
    families, notes = defaultdict(list), defaultdict(list)
    for name, operator in sorted(OPERATORS.items()):
        families[operator.family].append(name)
        if operator.note:
            notes[operator.note].append(name)
    return _PAGE.format(
        newest=NEWEST_OPSETS[""],
        families="\n".join(
            f"| {f} | {', '.join(names)} |" for f, names in sorted(families.items())
        ),
        control=", ".join(CONTROL_FLOW),
        random=", ".join(RANDOM_OPERATORS),
        notes="\n".join(f"| {', '.join(names)} | {note} |" for note, names in notes.items()),
    )


if __name__ == "__main__":
    print(format_operator_page(), end="")

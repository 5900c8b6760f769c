"""The arguments and options that commands share, and what they mean."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from polycast.base.errors import InputError
from polycast.files.access import is_stream

if TYPE_CHECKING:
    from polycast.graph.model import Model
    from polycast.polynomial.box import Box

VECTOR_HELP = "a list (0.1,-2), one number for all, or a file"


def make_vector_option(flag: str, description: str) -> Any:
    """Return an option whose text goes to `polycast.cli.values.read_vector`."""
    return Option(flag, metavar="VECTOR", help=f"{description}: {VECTOR_HELP}.")


SavedFile = Annotated[Path, Argument(metavar="SAVED", help="A .npz file that polycast saved.")]
TableFile = Annotated[
    Path, Argument(metavar="TABLE", help="A table, with or without a header; - is standard input.")
]
# A parameter named `output` is checked by `check_output` before its command starts.
Output = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Write the result to this file.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Wrt = Annotated[
    str | None,
    Option(metavar="INPUTS", help="Use only these inputs, by name or number (0,2); hold the rest."),
]
Target = Annotated[
    str | None,
    Option(metavar="COLUMN", help="The column to predict, by name or number; by default the last."),
]
Ignore = Annotated[str | None, Option(metavar="COLUMNS", help="Columns to leave out.")]
InputScale = Annotated[
    str | None, make_vector_option("--input-scale", "For int32, the value of one count of an input")
]
OutputScale = Annotated[str | None, make_vector_option("--output-scale", "The same for an output")]
Extrapolate = Annotated[
    bool, Option("--extrapolate", help="Allow points outside the box, where no bound holds.")
]


@dataclass
class ModelOptions:
    """A model file and how to read it. As a parameter's type, it stands for all these options."""

    model: Annotated[
        Path, Argument(metavar="MODEL", help="An ONNX, NNet, Keras, TFLite or SB3 file.")
    ]
    output_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="Keep only this output tensor. Repeatable.")
    ] = None
    fix: Annotated[
        list[str] | None,
        Option(metavar="NAME=VECTOR", help="Hold this input or input tensor constant. Repeatable."),
    ] = None
    shape: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]1,20,3", help="An input's shape, where the file leaves it open."),
    ] = None
    example: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]FILE", help="A sample input (.npy or a table) that gives it."),
    ] = None
    names: Annotated[
        str | None, Option(metavar="A,B,...", help="Names for the model's inputs, in order.")
    ] = None
    step: Annotated[
        bool, Option("--step", help="Load one step of a recurrent model, with its state as input.")
    ] = False
    activation: Annotated[
        str | None, Option(metavar="NAME", help="An SB3 policy's activation, if it is custom code.")
    ] = None
    observation_statistics: Annotated[
        str | None, Option(metavar="FILE", help="An SB3 policy's VecNormalize file, or none.")
    ] = None

    def get_keywords(self) -> dict[str, Any]:
        """Return the keywords of `load_model` that were provided."""
        from polycast.cli import values

        keywords = {
            "outputs": self.output_name or None,
            "fixed": values.read_fixed(self.fix) if self.fix else None,
            "example": values.read_example(self.shape or [], self.example or []),
            "names": None if self.names is None else values.split_list(self.names),
            "step": self.step or None,
            "activation": self.activation,
            "observation_statistics": self.observation_statistics != "none"
            and self.observation_statistics,
        }
        return {key: value for key, value in keywords.items() if value is not None}

    def load(self) -> Model:
        from polycast.importers import load_model

        return load_model(self.model, **self.get_keywords())


@dataclass
class BoxOptions:
    """A box of inputs. As a parameter's type, it stands for all these options."""

    lower: Annotated[str | None, make_vector_option("--lower", "The box's lower corner")] = None
    upper: Annotated[str | None, make_vector_option("--upper", "The box's upper corner")] = None
    box: Annotated[
        Path | None, Option(metavar="FILE", help="Take the box from a .vnnlib file instead.")
    ] = None
    disjunct: Annotated[
        int | None,
        Option(metavar="N", help="Which of that file's boxes, from 0, if it has several."),
    ] = None

    @property
    def is_provided(self) -> bool:
        return (self.lower, self.upper, self.box, self.disjunct) != (None,) * 4

    def load(self, names: Sequence[str]) -> Box:
        """Return the box over the inputs `names`."""
        from polycast.cli.values import read_vector
        from polycast.polynomial.box import Box

        if (self.box, self.disjunct) == (None, None) and self.lower and self.upper:
            lower = read_vector(self.lower, names, "--lower")
            return Box(lower, read_vector(self.upper, names, "--upper"))
        if self.box is None or (self.lower, self.upper) != (None, None):
            raise InputError("Give the box either as --lower and --upper, or as --box FILE.vnnlib.")
        box = Box.from_vnnlib(self.box, self.disjunct)
        if len(box) != len(names):
            raise InputError(
                f"{self.box} bounds {len(box)} inputs, but there are {len(names)}. "
                "Give the file that belongs to this model."
            )
        return box

    def load_union(self, names: Sequence[str]) -> list[Box]:
        """Return one box per row of --lower and --upper, or per disjunct of --box."""
        from polycast.cli.values import read_vectors
        from polycast.files.vnnlib import read_property
        from polycast.polynomial.box import Box

        if self.box is not None and (self.lower, self.upper, self.disjunct) == (None,) * 3:
            if len(cases := read_property(self.box, is_box_only=True).cases) > 1:
                return [Box(case.lower, case.upper) for case in cases]
        elif (self.box, self.disjunct) == (None, None) and self.lower and self.upper:
            lowers = read_vectors(self.lower, names, "--lower")
            uppers = read_vectors(self.upper, names, "--upper")
            if len(lowers) != len(uppers):
                raise InputError(
                    f"--lower has {len(lowers):,} rows and --upper has {len(uppers):,}. Give one "
                    "of each per box."
                )
            return list(map(Box, lowers, uppers, strict=True))
        return [self.load(names)]


def check_output(path: Path, arguments: Iterable[Any]) -> None:
    """Refuse a path that cannot be written, or that is a file named among the other arguments."""
    directory = os.path.dirname(os.path.realpath(path))
    if str(path) == "-" or os.path.isdir(path):
        raise InputError(f"Cannot write {path}: it is not a file name. Give -o the name of a file.")
    if is_stream(path):
        return
    if not os.path.isdir(directory):
        raise InputError(
            f"Cannot write {path}: there is no directory {directory}. Create it first."
        )
    if not os.access(directory, os.W_OK) or (os.path.exists(path) and not os.access(path, os.W_OK)):
        raise InputError(f"Cannot write {path}: it is read-only. Choose another path.")
    items = [item for a in arguments for item in (a if isinstance(a, list) else [a])]
    texts = [str(item) for item in items if isinstance(item, str | Path)]
    for source in [*texts, *(text.partition("=")[2] for text in texts)]:
        if os.path.isfile(source) and os.path.isfile(path) and os.path.samefile(source, path):
            raise InputError(f"{path} is also an input, and would be lost. Give -o another name.")

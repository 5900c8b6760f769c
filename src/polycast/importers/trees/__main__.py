"""Read one model file in a process of its own: python -m ... LIBRARY MODEL_FILE OUTPUT_FILE."""

import pickle
import sys
from pathlib import Path

from polycast.base.errors import PolycastError
from polycast.importers.trees.load import read_file


def write_ensemble(library: str, model_file: str, output_file: str) -> None:
    """Pickle the ensemble in the model file, or the error that it causes."""
    # The libraries import these if they can, which triples the time and is of no use here.
    sys.modules.update(dict.fromkeys(["sklearn", "pandas"]))  # type: ignore[arg-type]
    try:
        data = pickle.dumps(read_file(Path(model_file), library))
    except PolycastError as error:
        data = pickle.dumps(error)
    Path(output_file).write_bytes(data)


if __name__ == "__main__":
    write_ensemble(*sys.argv[1:])

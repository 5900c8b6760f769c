import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read by onnxruntime when it is imported
# The CUDA kernels run in numba's simulator. Set the variable to 0 to test them on a GPU.
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")

collect_ignore = ["importers/tensorflow_files/make.py"]  # a script that needs TensorFlow 2.15

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The directory of public models and data beside the checkout."""
    if not (SHARED / "models").is_dir():
        pytest.skip("the public models and data are not in ../shared")
    return SHARED

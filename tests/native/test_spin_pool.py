import subprocess
import sys

SCRIPT = """
import atexit
atexit.register(lambda: print(len(spin_pool._active_workers)))  # runs last
from polycast.native import spin_pool
spin_pool.MAX_IDLE_POLLS = 2**62
spin_pool.wake_workers(2)
"""


def test_exit_stops_polling_workers():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "0\n", "")

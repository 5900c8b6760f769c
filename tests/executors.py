"""Executors that watch, reorder or break the work that they are given."""

import pickle
import random
import threading
from concurrent.futures import Executor, Future


class RecordingExecutor(Executor):
    """Passes tasks on. It counts them, and raises `failure` in place of task number `limit`."""

    def __init__(self, inner, limit=None, failure=KeyboardInterrupt):
        self.inner, self.limit, self.failure = inner, limit, failure
        self._max_workers = inner._max_workers
        self.futures, self.sizes, self.most_in_flight = [], [], 0

    def submit(self, function, *arguments):
        if len(self.futures) == self.limit:
            raise self.failure
        self.sizes.append(len(pickle.dumps(arguments)))
        self.futures.append(self.inner.submit(function, *arguments))
        in_flight = sum(not future.done() for future in self.futures)
        self.most_in_flight = max(self.most_in_flight, in_flight)
        return self.futures[-1]

    @property
    def n_batches(self):
        """How many were computed."""
        finished = [future for future in self.futures if not future.cancelled()]
        return sum(len(future.result().results) for future in finished)


class ShufflingExecutor(Executor):
    """Runs each task at once, and delivers its result after a random delay."""

    def __init__(self, workers, seed=0):
        self._max_workers, self.random = workers, random.Random(seed)

    def submit(self, function, *arguments):
        future, result = Future(), function(*arguments)
        future.set_running_or_notify_cancel()
        threading.Timer(self.random.uniform(0, 0.01), future.set_result, [result]).start()
        return future

"""Followers for tests of tensor parallelism."""

import threading

import psutil

from logitd.engine.parallel import places
from logitd.engine.parallel.follower import Follower
from logitd.engine.parallel.link import Link
from tests.support.cuda import cuda_backend


def follow_in_threads(monkeypatch):
    """The same messages and the same gloo, without the seconds that each new process spends on imports."""

    class InThread(threading.Thread):
        def __init__(self, connected):
            super().__init__(daemon=True)
            self.link = Link(connected)
            self.start()

        def run(self):
            self.status = Follower(self.link).run()
            self.link.close()

        def kill(self):
            self.link.close()

        def wait(self, timeout=1):
            self.join(timeout)
            return getattr(self, "status", 1)

    monkeypatch.setattr(places, "start_follower", InThread)


def unverified_cuda_backend(device, dtype):
    """The start-up check is slow, and a follower sees no monkeypatch."""
    backend = cuda_backend(device, dtype)
    backend.verify = lambda *_: None
    return backend


def followers_of(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if "logitd.engine.parallel.follower" in child.cmdline()]


def has_ended(process):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

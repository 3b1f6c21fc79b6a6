"""Run a function in the background, on threads or in processes that are replaced if they die."""

from granular.introspection.fingerprints import files_read, fingerprint
from granular.workers.cpu_quota import cores
from granular.workers.messages import SendError, StartError, WorkerDiedError
from granular.workers.pool import Future, Pool

__all__ = [
    "Future",
    "Pool",
    "SendError",
    "StartError",
    "WorkerDiedError",
    "cores",
    "files_read",
    "fingerprint",
]

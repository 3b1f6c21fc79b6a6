"""What can go wrong between a pool and its processes. The pool's owner adds the remedy."""

ATTEMPTS = 3  # So many workers must die on one job before the pool gives it up.


class SendError(TypeError):
    """The function, or one of its results, cannot be pickled. The message says why."""


class StartError(RuntimeError):
    """A worker process could not load the function, or a variable that it uses."""


class WorkerDiedError(ChildProcessError):
    """Workers kept dying on one job. The message says how, as in 'exited with status 7'."""


class PortableError(Exception):
    """Wraps an error in a worker, and arrives in the parent as that error, with its cause.

    Many exceptions do not survive pickling. Such an error arrives as a RuntimeError with its text,
    and such a cause is left out.
    """

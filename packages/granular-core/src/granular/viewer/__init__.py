"""A local web page that shows and searches a dataset.

`static/` is the page, and `routes` what it asks for. A `scan` runs a `query` over the dataset's
`fields`, and a `summary` counts a field's values for its heading.
"""

import contextlib
import errno
import warnings

from bagfile import as_path
from bagfile.storage import AnyPath, storage_of
from granular import datasets
from granular.utils import Closing
from granular.viewer.server import Server

__all__ = ["Viewer", "view"]


class Viewer(Closing):
    """A running page, at `url`, which holds a secret. Close it, or use it in a `with` statement."""

    def __init__(self, server: Server, resources: contextlib.ExitStack) -> None:
        super().__init__()
        self.url = server.url
        self._server, self._resources = server, resources

    def one_time_url(self) -> str:
        """Return an address that leads to `url` once, for a command line, which others can read."""
        return self._server.one_time_url()

    def close(self) -> None:
        """End every connection and thread, and free the port. Closing again does nothing."""
        self.closed = True
        self._resources.close()

    def __repr__(self) -> str:
        return f"<Viewer at {self.url}{', closed' if self.closed else ''}>"


def view(dataset: AnyPath | datasets.Reader, *, port: int = 0, strict: bool = True) -> Viewer:
    """Serve a page that shows a dataset, on loopback and in the background.

    Args:
        dataset: A path, or an open reader, such as one with decoders of your own.
        port: The port to listen on. By default, any that is free.
        strict: Refuse a path that lacks a shard or has a file cut short.
    """
    if not 0 <= port <= 65535:
        raise ValueError(f"The port must be from 0 to 65535, not {port}.")
    from granular.viewer.routes import Routes  # pyarrow takes a while to import.

    with contextlib.ExitStack() as resources:
        gaps: list[datasets.Gap] = []
        if isinstance(dataset, datasets.Reader):
            reader, name, notice = dataset, type(dataset).__name__, None
        else:
            path = as_path(dataset)
            notice = datasets.unfinished(path)  # Asked first, as an import may end meanwhile.
            notice = notice and notice.replace(", or pass strict=False to read what is there", "")
            # Without decoders, so that a type with no codec fails only its own cells.
            reader = datasets.open(path, None, strict=strict and not notice)
            resources.enter_context(reader)
            gaps = [] if strict else datasets.gaps(path)
            # A store's path spells its URL without the password or signature that the user gave.
            name = str(path if storage_of(path).remote else dataset)
        facts = {"name": name, "unfinished": notice, "gaps": [gap._asdict() for gap in gaps]}
        routes = Routes(reader, facts)
        resources.callback(routes.close)
        try:
            server = Server(port, routes.answer)
        except OSError as error:
            fault = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise type(error)(
                f"Cannot listen on port {port}: {fault}. Choose another, or 0 for any free one."
            ) from None
        resources.callback(server.stop)
        if notice:
            warnings.warn(notice, stacklevel=2)
        return Viewer(server, resources.pop_all())

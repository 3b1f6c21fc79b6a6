"""A local web page that shows a dataset. `static/` is the page, and `routes` what it asks for."""

from granular.viewer.launch import Viewer, view

__all__ = ["Viewer", "view"]

"""Batched forms of PyTorch's ops. Importing this fills the table and connects the dispatcher."""

from matchbox.rules import attention, cells, dispatch, joins, layers, losses, products

__all__ = ["attention", "cells", "dispatch", "joins", "layers", "losses", "products"]

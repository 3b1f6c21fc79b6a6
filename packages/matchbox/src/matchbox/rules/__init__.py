"""Batched forms of PyTorch's ops. Importing this fills the table and connects the dispatcher."""

from matchbox.rules import attention, dispatch, joins, layers, losses, products

__all__ = ["attention", "dispatch", "joins", "layers", "losses", "products"]

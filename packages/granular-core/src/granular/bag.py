"""Bags, under the module name that Granular's users import."""

from bagfile import BagReader, BagWriter

__all__ = ["BagReader", "BagWriter"]

"""Layers, attention and losses. Convolution and pooling are in `spatial`."""

"""Codecs turn the values of one type into records and back. Plugins add more."""

from granular.codecs.codec import Codec, hookimpl
from granular.codecs.tables import decoders, encoders, find_decoder, find_encoder

__all__ = ["Codec", "decoders", "encoders", "find_decoder", "find_encoder", "hookimpl"]

"""Short descriptions and thumbnails of stored values, for the viewer's page and for notebooks.

This knows codecs but not datasets, so that a reader can show itself in a notebook.
"""

from granular.preview.cells import MAX_DECODED, describe, describe_value, error_text
from granular.preview.media import convert_media, media_kind

__all__ = ["MAX_DECODED", "convert_media", "describe", "describe_value", "error_text", "media_kind"]

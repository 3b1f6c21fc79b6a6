"""Train and run the models of Hugging Face's transformers without padding."""

import importlib.util

if not all(map(importlib.util.find_spec, ("accelerate", "transformers"))):
    raise ModuleNotFoundError(
        "matchbox.hf needs transformers and accelerate. Install the extra: torch-matchbox[hf]."
    )

from matchbox.hf.trainer import Trainer
from matchbox.hf.unpadding import unpadded

__all__ = ["Trainer", "unpadded"]

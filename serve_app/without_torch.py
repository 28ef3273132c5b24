"""Keeps torch out of a process that computes nothing, where it would take seconds and 200 MB."""

import os
import sys


def hide_torch() -> None:
    """Call it before transformers is imported: that imports torch even for a tokenizer."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing

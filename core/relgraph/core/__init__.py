"""The algorithms, the fitted model and its store. Start at `scoring.py`; docs/architecture.md describes the layers."""

from relgraph.core.errors import InputError, StoreError
lazy from relgraph.core.published import cut_scores

__all__ = ["InputError", "StoreError", "cut_scores"]

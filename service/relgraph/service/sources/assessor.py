"""Batch assessment: the rows of one `assess` call, grouped by source and summarized."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relgraph.common.reports import SourceSummary
from relgraph.core.classes import UNLABELLED
from relgraph.core.drift.assessment import Assessment
from relgraph.core.drift.baseline import DriftContext
from relgraph.core.drift.faults import MAX_BATCH_COPY_FRACTION, MIN_BATCH_ROWS
from relgraph.core.scores.duplicate import NO_DUPLICATE
from relgraph.core.scoring import ScoredBatch
from relgraph.service.errors import InvalidArgumentError
from relgraph.service.sources.alerts import get_column_names
from relgraph.service.sources.registry import SourceRegistry
from relgraph.v1 import limits

MAX_BUFFERED_ROWS = 1 << 16
"""Near-duplicates are detected among this many rows at a time, which bounds the memory of an assessment."""
MAX_BUFFER_BYTES = 256 * MAX_BUFFERED_ROWS


@dataclass
class _SourceTotals:
    assessment: Assessment
    row_counts: Counter[str] = field(default_factory=Counter)
    """By the name of their field in `SourceSummary`."""
    expected_outlier_count: float = 0.0


class SourceAssessor:
    """Thread-safe."""

    def __init__(self, sources: SourceRegistry, context: DriftContext) -> None:
        self._sources = sources
        self._context = context
        self._lock = threading.Lock()
        self._buffered_row_count = 0
        self._totals_by_source: dict[str, _SourceTotals] = {}

    def add_rows(self, scored: ScoredBatch, source_names: Sequence[str], alpha: float) -> None:
        """`source_names` has one element per row."""
        distinct_names, name_indices = np.unique(np.array(source_names, object), return_inverse=True)
        with self._lock:
            source_count = len({*self._totals_by_source, *distinct_names})
            if source_count > limits.MAX_SOURCES_PER_ASSESSMENT:
                raise InvalidArgumentError(
                    f"an assessment may have at most {limits.MAX_SOURCES_PER_ASSESSMENT:,} sources, "
                    f"but this one has {source_count:,}"
                )
            for index, source_name in enumerate(distinct_names):
                self._add_source_rows(source_name, scored[name_indices == index], alpha)
            self._buffered_row_count += len(scored)
            if self._buffered_row_count >= MAX_BUFFERED_ROWS:
                self._buffered_row_count = 0
                for totals in self._totals_by_source.values():
                    totals.assessment.flush_rows()

    def compute_summaries(self) -> list[SourceSummary]:
        with self._lock:
            return [self._summarize_source(source_name) for source_name in sorted(self._totals_by_source)]

    def _add_source_rows(self, source_name: str, scored: ScoredBatch, alpha: float) -> None:
        if source_name not in self._totals_by_source:
            assessment = Assessment(self._context, self._sources.get_baseline(source_name))
            self._totals_by_source[source_name] = _SourceTotals(assessment)
        totals = self._totals_by_source[source_name]
        scores, is_valid = scored.scores, scored.is_valid

        totals.assessment.add_rows(scored.to_traffic())
        masks = {
            "invalid_rows": ~is_valid,
            "outliers": scores["is_outlier"] & is_valid,
            "labelled_rows": scored.observations["label"] != UNLABELLED,
            "label_errors": scores["is_label_error"],
            "training_copies": scores["duplicate_of"] != NO_DUPLICATE,
        }
        totals.row_counts["rows"] += len(scored)
        for name, mask in masks.items():
            totals.row_counts[name] += int(mask.sum())
        totals.expected_outlier_count += alpha * int(is_valid.sum())

    def _summarize_source(self, source_name: str) -> SourceSummary:
        totals = self._totals_by_source[source_name]
        result = totals.assessment.compute_result()
        degradations = [kind.public_name for kind in sorted(result.degraded_kinds)]
        row_count = totals.row_counts["rows"]
        if row_count >= MIN_BATCH_ROWS and totals.row_counts["training_copies"] > MAX_BATCH_COPY_FRACTION * row_count:
            degradations.append("training_copies")
        counts_and_rates: dict[str, Any] = {**totals.row_counts, **result.rates._asdict()}
        return SourceSummary(
            source=source_name,
            harms=degradations,
            expected_outliers=totals.expected_outlier_count,
            repeats=result.duplicate_row_count,
            columns=get_column_names(result.shifted_columns, self._sources.model),
            **counts_and_rates,
        )

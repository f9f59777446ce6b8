"""The label that each source predicts for each row, by a nearest-neighbor vote in which every source has equal weight.

A row's consensus is the label with the most votes. Its own source has a lower weight, so a tie is resolved against the
row, and a disagreement without a majority is still visible. A source that does not use a row's label abstains.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.neighbors import NearestNeighbors

from relgraph.core.pruning.projection import LabelledPoints, build_contingency_table, sum_by_group
from relgraph.core.runtime.progress import track_progress

MAX_REFERENCE_ROWS = 10_000
"""Of all sources together. A fixed number keeps the search linear in the number of rows."""
MIN_REFERENCE_ROWS_PER_CLASS = 20
"""A source keeps this many rows of each class, even past the limit above, so that its rare classes can be predicted."""
MIN_NEIGHBORS, MAX_NEIGHBORS = 3, 10
"""Within this range a source uses a third of its mean class size, so that a small source's vote is equally local."""
SAME_SOURCE_WEIGHT = 0.25
"""Large enough to break a tie among the other sources, and too small to confirm the source's own errors."""
UNTRUSTED_LABEL_WEIGHT = 0.5
"""The weight of votes for an untrusted row's label. Keeping a wrong row costs more than removing an ambiguous one."""
MIN_SUPPORT = 3
"""A source with fewer rows of a label or group has no information about it."""
MAX_BLOCK_VOTES = 4_000_000
"""Rows x sources x classes in one block, which bounds the memory."""


@dataclass(frozen=True)
class Votes:
    consensus: np.ndarray
    """(n,) the label with the most votes."""
    for_label: np.ndarray
    """(n, S) the fraction of each source's vote that goes to the row's label."""
    for_consensus: np.ndarray
    """(n, S) the fraction that goes to the row's consensus."""
    confusion: np.ndarray
    """(S, C, C) at [s, y, c], the fraction of source s's votes that go to y at the other sources' rows labelled c."""


@dataclass(frozen=True)
class _SourceVoter:
    """A nearest-neighbor classifier over a sample of one source's rows."""

    reference_indices: np.ndarray
    search: NearestNeighbors

    @classmethod
    def fit(cls, rows: LabelledPoints, is_eligible: np.ndarray, rng: np.random.Generator) -> Self:
        shuffled_indices = rng.permutation(np.flatnonzero(is_eligible))
        positions = np.arange(len(shuffled_indices))
        class_order = np.argsort(rows.labels[shuffled_indices], kind="stable")
        sorted_labels = rows.labels[shuffled_indices[class_order]]
        ranks_within_class = positions - np.searchsorted(sorted_labels, sorted_labels)
        is_reference = positions < MAX_REFERENCE_ROWS // rows.source_count
        is_reference[class_order] |= ranks_within_class < MIN_REFERENCE_ROWS_PER_CLASS
        reference_indices = shuffled_indices[is_reference]

        mean_class_size = len(reference_indices) / len(np.unique(sorted_labels))
        neighbor_count = int(np.clip(mean_class_size / 3, MIN_NEIGHBORS, MAX_NEIGHBORS))
        # One extra neighbor is needed, because a reference row finds itself.
        search = NearestNeighbors(n_neighbors=min(neighbor_count + 1, len(reference_indices)))
        return cls(reference_indices, search.fit(rows.points[reference_indices]))

    def predict_probs(self, rows: LabelledPoints, query_indices: np.ndarray) -> np.ndarray:
        """Return (queries, C) the leave-one-out vote. A neighbor's weight is proportional to 1 / sqrt(its rank)."""
        neighbors = self.reference_indices[self.search.kneighbors(rows.points[query_indices], return_distance=False)]
        is_counted = neighbors != query_indices[:, None]
        is_counted[:, -1] &= ~is_counted.all(1)  # Drop the extra neighbor, unless the query has found itself.
        weights = is_counted / np.sqrt(is_counted.cumsum(1).clip(min=1))
        weights /= weights.sum(1, keepdims=True)
        positions = np.arange(len(query_indices))[:, None]
        shape = len(query_indices), rows.class_count
        return build_contingency_table((positions, rows.labels[neighbors]), shape, weights)


def compute_votes(rows: LabelledPoints, is_trusted: np.ndarray, rng: np.random.Generator) -> Votes:
    """Compute the vote at every row. Only the rows marked in (n,) `is_trusted` serve as neighbors."""
    source_count, class_count = rows.label_counts.shape
    trusted_counts = build_contingency_table(
        (rows.labels[is_trusted], rows.sources[is_trusted]), (class_count, source_count)
    )
    has_support = trusted_counts >= MIN_SUPPORT
    voters = {
        source: _SourceVoter.fit(rows, is_trusted & (rows.sources == source), rng)
        for source in np.flatnonzero(has_support.any(0))
    }

    consensus = np.empty(len(rows), np.int64)
    for_label = np.empty((len(rows), source_count), np.float32)
    for_consensus = np.empty_like(for_label)
    confusion = np.zeros((class_count, source_count, class_count), np.float32)
    block_count = len(rows) * source_count * class_count // MAX_BLOCK_VOTES + 1
    for block in track_progress(np.array_split(np.arange(len(rows)), block_count), "Comparing labels"):
        labels = rows.labels[block]
        positions = np.arange(len(block))
        is_same_source = rows.sources[block, None] == np.arange(source_count)
        probs = np.zeros((len(block), source_count, class_count), np.float32)
        for source, voter in voters.items():
            probs[:, source] = voter.predict_probs(rows, block)

        other_source_probs = (probs * ~is_same_source[..., None]).reshape(len(block), -1)
        confusion += sum_by_group(other_source_probs, labels, class_count).reshape(confusion.shape)

        probs *= has_support[labels, :, None]
        totals = np.einsum("ns,nsc->nc", np.where(is_same_source, SAME_SOURCE_WEIGHT, 1), probs)
        totals[positions, labels] *= np.where(is_trusted[block], 1, UNTRUSTED_LABEL_WEIGHT)
        consensus[block] = np.where(totals.any(1), totals.argmax(1), labels)
        for_label[block] = probs[positions, :, labels]
        for_consensus[block] = probs[positions, :, consensus[block]]
    confusion /= confusion.sum(2, keepdims=True).clip(min=1)
    return Votes(consensus, for_label, for_consensus, confusion.transpose(1, 2, 0))

"""Groups of rows whose label the other sources contradict, and sources with unusually noisy labels.

A group is the set of rows of source s that are labelled y and have the consensus c. Similar classes and isolated errors
put rows of every source into such groups, so a group counts as a disagreement only if all of these hold:

1. Its fraction of s's rows labelled y exceeds that of the other sources, significantly and by a large factor.
   Fractions within a label do not depend on a source's class mix.
2. The disagreement is symmetric: s predicts y for the other sources' rows labelled c. A source that only has a
   covariate shift, or a cluster that the others lack, still predicts c.
3. The disagreeing sources are confident.

A majority rejects the group's label if two or more sources disagree, and they outweigh the agreeing ones. Otherwise the
group is an unresolved conflict.
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import false_discovery_control, hypergeom

from relgraph.core.pruning.projection import LabelledPoints, build_contingency_table
from relgraph.core.pruning.votes import MIN_SUPPORT, Votes

FALSE_DISCOVERY_RATE = 0.01
MIN_RATE_RATIO = 2.5
"""The minimum effect size, relative to the baseline rate. With enough rows, any covariate shift is significant."""
MIN_VOTE_RATIO = 3.5
"""The disagreeing sources' vote for the consensus, relative to their vote for the label. Correctly labelled rows that a
covariate shift has moved across a class boundary stay near it, where the ratio is lower."""
WHOLE_CLASS_FRACTION = 2 / 3
MIN_VOTE_RATIO_FOR_WHOLE_CLASS = 2.0
"""A covariate shift rarely moves that fraction of a class. A lower ratio then suffices, and covers similar classes."""
MIN_SYMMETRY_RATIO = 0.5
"""A wrong label has about the same excess rate in a source's predictions as in its rows. Half of that is required."""
SUFFICIENT_PREDICTION_EXCESS = 0.1
"""Always sufficient: a dense cluster of wrong labels holds many of a source's rows, but is near few of the others'."""
TIE_BREAK_VOTE_RATIO = 1.3
"""If as many sources agree as disagree, the consensus needs this multiple of the label's vote. That happens when the
agreeing sources mislabel only a part of the class."""
MAX_ISOLATED_ERROR_VOTE = 0.1
"""A row is an isolated error if its label's mean vote is below this, and its own source's is below twice this."""
MIN_NOISE_RATE_EXCESS = 0.05
"""A noisy source's rate of isolated errors exceeds the baseline by this, which is more than hard rows explain."""


@dataclass(frozen=True)
class LabelDisagreement:
    source: int
    label: int
    consensus: int
    row_indices: np.ndarray
    fraction: float
    """The group's fraction of the source's rows that have this consensus and either of the two labels."""
    disagreeing_sources: np.ndarray
    """The sources that prefer the consensus to the label at these rows."""
    has_majority: bool
    """Whether a majority of the sources rejects the label."""


def find_disagreements(rows: LabelledPoints, votes: Votes) -> list[LabelDisagreement]:
    """Return the groups that meet the module's three conditions, the largest first."""
    shape = rows.source_count, rows.class_count, rows.class_count
    group_sizes = build_contingency_table((rows.sources, rows.labels, votes.consensus), shape)
    groups = np.argwhere((group_sizes >= MIN_SUPPORT) & ~np.eye(rows.class_count, dtype=bool))
    sources, labels, consensus = groups.T
    baseline_rates, is_significant = _compare_with_baseline(
        group_sizes[:, labels, consensus].T, rows.label_counts.T[labels], sources
    )
    rates = group_sizes[sources, labels, consensus] / rows.label_counts[sources, labels]
    is_excessive = is_significant & (rates >= MIN_RATE_RATIO * baseline_rates)

    results = (_evaluate_group(rows, votes, group_sizes, *group) for group in groups[is_excessive].tolist())
    return sorted(filter(None, results), key=lambda disagreement: -len(disagreement.row_indices))


def mark_noisy_sources(rows: LabelledPoints, votes: Votes, is_trusted: np.ndarray) -> np.ndarray:
    """Return (S,) bool: the sources whose trusted rows have far more isolated errors than the others', in any class."""
    source_count = rows.source_count
    voter_counts = (rows.label_counts >= MIN_SUPPORT).sum(0)[rows.labels]
    same_source_votes = votes.for_label[np.arange(len(rows)), rows.sources]
    is_isolated_error = (
        (voter_counts > 2)  # As for groups, it takes two other sources to reject a label.
        & (votes.for_label.sum(1) < MAX_ISOLATED_ERROR_VOTE * voter_counts)
        & (same_source_votes < 2 * MAX_ISOLATED_ERROR_VOTE)
    )
    row_counts = np.bincount(rows.sources[is_trusted], minlength=source_count)
    error_counts = np.bincount(rows.sources[is_trusted & is_isolated_error], minlength=source_count)
    baseline_rates, is_significant = _compare_with_baseline(
        np.tile(error_counts, (source_count, 1)), np.tile(row_counts, (source_count, 1)), np.arange(source_count)
    )
    min_rates = np.maximum(MIN_RATE_RATIO * baseline_rates, baseline_rates + MIN_NOISE_RATE_EXCESS)
    return is_significant & (error_counts >= row_counts * min_rates)


def _compare_with_baseline(
    event_counts: np.ndarray, row_counts: np.ndarray, tested_sources: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run g one-sided Fisher's exact tests, on (g, S) `event_counts` out of (g, S) `row_counts`.

    Returns (g,) the baseline rate among the other sources, and (g,) whether the rate of `tested_sources` exceeds it at
    `FALSE_DISCOVERY_RATE`. A source whose rate is closer to the tested one than to the median may have the same error,
    so it is excluded from the baseline.
    """
    is_tested = tested_sources[:, None] == np.arange(event_counts.shape[1])
    rates = event_counts / row_counts.clip(min=1)
    is_baseline = ~is_tested & (row_counts >= MIN_SUPPORT)
    median_rates = np.ma.median(np.ma.masked_array(rates, ~is_baseline), axis=1).filled(0)
    midpoints = (median_rates + rates[is_tested]) / 2
    is_baseline &= rates <= np.maximum(median_rates, midpoints)[:, None]

    baseline_events = (event_counts * is_baseline).sum(1)
    baseline_sizes = (row_counts * is_baseline).sum(1)
    tested_events = event_counts[is_tested]
    tested_sizes = row_counts[is_tested]
    p_values = hypergeom.sf(
        tested_events - 1, baseline_sizes + tested_sizes, baseline_events + tested_events, tested_sizes
    )
    is_significant = false_discovery_control(p_values.clip(0, 1)) <= FALSE_DISCOVERY_RATE
    return baseline_events / baseline_sizes.clip(min=1), is_significant


def _evaluate_group(
    rows: LabelledPoints, votes: Votes, group_sizes: np.ndarray, source: int, label: int, consensus: int
) -> LabelDisagreement | None:
    """Check the module's conditions 2 and 3. Returns None if either fails, or if most sources agree with the label."""
    label_pair = [label, consensus]
    uses_both_labels = (rows.label_counts[:, label_pair] >= MIN_SUPPORT).all(1)
    is_comparable = uses_both_labels & (np.arange(rows.source_count) != source)
    if not is_comparable.any():
        return None

    # The rate of `label` within the pair: in each source's rows with this consensus, and in this source's predictions.
    row_rates = group_sizes[:, label, consensus] / group_sizes[:, label_pair, consensus].sum(1).clip(min=1)
    pair_votes = votes.confusion[source, label_pair, consensus]
    prediction_rate = pair_votes[0] / pair_votes.sum().clip(min=1e-9)
    baseline_rate = np.quantile(row_rates[is_comparable], 0.5, method="lower")
    min_excess = min(MIN_SYMMETRY_RATIO * (row_rates[source] - baseline_rate), SUFFICIENT_PREDICTION_EXCESS)
    if prediction_rate - baseline_rate < min_excess:
        return None

    row_indices = np.flatnonzero((rows.sources == source) & (rows.labels == label) & (votes.consensus == consensus))
    # A source without rows of this consensus votes for whichever class is nearest, which is uninformative.
    is_informative = is_comparable | (group_sizes[:, :, consensus].sum(1) >= MIN_SUPPORT)
    label_votes = votes.for_label[row_indices].mean(0) * is_informative
    consensus_votes = votes.for_consensus[row_indices].mean(0) * is_informative
    disagreeing = np.flatnonzero(is_comparable & (consensus_votes > label_votes))
    agreeing = np.flatnonzero(label_votes > consensus_votes)
    is_whole_class = min(row_rates[source], prediction_rate) >= WHOLE_CLASS_FRACTION
    min_vote_ratio = MIN_VOTE_RATIO_FOR_WHOLE_CLASS if is_whole_class else MIN_VOTE_RATIO
    is_confident = consensus_votes[disagreeing].sum() > min_vote_ratio * label_votes[disagreeing].sum()
    if not is_confident or len(agreeing) > len(disagreeing):
        return None

    wins_tie = consensus_votes.sum() > TIE_BREAK_VOTE_RATIO * label_votes.sum()
    has_majority = bool(len(disagreeing) >= 2 and (len(disagreeing) > len(agreeing) or wins_tie))
    return LabelDisagreement(source, label, consensus, row_indices, float(row_rates[source]), disagreeing, has_majority)

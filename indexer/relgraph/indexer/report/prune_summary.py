"""The two-sentence summary of a pruning: its effect on accuracy, and which rows were removed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from relgraph.indexer.prune_evaluation import Trial
from relgraph.indexer.prune_result import PrunedSource, PruneResult

type SummaryTone = Literal["good", "caution", "alert", "plain"]

MAX_NAMED_SOURCES = 2
MAX_NAMED_LABELS = 2
MIN_NAMED_LABEL_FRACTION = 0.1
"""Apart from the most frequent one, a label is named only if it has this fraction of a source's removed rows."""
MIN_CHANGE_POINTS = 0.5
"""A smaller change in accuracy, in percentage points, is reported as no change."""
MIN_SOURCE_LOSS_POINTS = 5
"""A loss of this many percentage points on one source is reported even if the mean does not fall."""


class TextSpan(NamedTuple):
    text: str
    is_name: bool = False
    """Whether it is a name from the user's data, which the report displays as a tag."""


@dataclass(frozen=True)
class PruneSummary:
    accuracy_sentence: str
    removal_spans: list[TextSpan]
    tone: SummaryTone

    def __str__(self) -> str:
        removal_sentence = "".join(span.text for span in self.removal_spans)
        return f"{self.accuracy_sentence} {removal_sentence}".strip()


def build_prune_summary(pruning: PruneResult, trials: Sequence[Trial]) -> PruneSummary:
    if pruning.is_spurious.any():
        accuracy_sentence, tone = _describe_accuracy(pruning, trials)
        return PruneSummary(accuracy_sentence, _describe_removals(pruning), tone)
    text = f"Nothing was removed: {pruning.stop_reason}."
    conflict_count = int(pruning.in_conflict.sum())
    if conflict_count:
        text += f" {conflict_count:,} rows are in conflicts that no majority decides."
    return PruneSummary("", [TextSpan(text)], "caution" if conflict_count else "plain")


def _describe_removals(pruning: PruneResult) -> list[TextSpan]:
    sources = sorted((source for source in pruning.sources if source.removed), key=lambda source: -source.removed)
    spans = [TextSpan(f"Removed {pruning.is_spurious.sum():,} of {len(pruning.removal_rank):,} rows: ")]
    for index, source in enumerate(sources[:MAX_NAMED_SOURCES]):
        if index:
            spans.append(TextSpan("; "))
        spans += _describe_source(source)
    if unnamed_sources := sources[MAX_NAMED_SOURCES:]:
        origin = "one other source" if len(unnamed_sources) == 1 else f"{len(unnamed_sources)} other sources"
        spans.append(TextSpan(f"; and {sum(source.removed for source in unnamed_sources):,} from {origin}"))
    return [*spans, TextSpan(".")]


def _describe_source(source: PrunedSource) -> list[TextSpan]:
    label_counts = Counter[str]()
    for group in source.removals:
        label_counts[str(group.label)] += group.rows
    top_label, *next_labels = (label for label, _ in label_counts.most_common(MAX_NAMED_LABELS))
    next_labels = [label for label in next_labels if label_counts[label] >= MIN_NAMED_LABEL_FRACTION * source.removed]
    named_fraction = sum(label_counts[label] for label in (top_label, *next_labels)) / source.removed
    qualifier = ""
    if named_fraction < 1:
        qualifier = "mostly " if named_fraction > 0.5 else "most often "

    spans = [
        TextSpan(f"{source.removed:,} from "),
        TextSpan(source.name, is_name=True),
        TextSpan(f", {qualifier}labelled "),
        TextSpan(top_label, is_name=True),
    ]
    for label in next_labels:
        spans += [TextSpan(" or "), TextSpan(label, is_name=True)]
    return spans


def _describe_accuracy(pruning: PruneResult, trials: Sequence[Trial]) -> tuple[str, SummaryTone]:
    """Use all rows of the held-out sources. Their kept rows alone would be biased in favor of pruning."""
    if not trials:
        return "Accuracy was not measured; --evaluate does that.", "plain"
    source_sizes = {source.name: source.rows for source in pruning.sources}
    accuracies = np.array([(trial.before, trial.after) for trial in trials])
    weights = [source_sizes[trial.source] for trial in trials]
    before, after = np.average(accuracies, axis=0, weights=weights).round(3)
    change_points = 100 * (after - before)
    worst_change_points = 100 * np.diff(accuracies).min()

    subject = "Accuracy on sources left out"
    values = f"from {before:.1%} to {after:.1%}"
    if change_points <= -MIN_CHANGE_POINTS:
        return (
            f"{subject} fell by {-change_points:.1f} points, {values}, so check the rows before you drop them.",
            "alert",
        )
    has_improved = change_points >= MIN_CHANGE_POINTS
    change = f"rose by {change_points:.1f} points, {values}" if has_improved else f"hardly changed, {values}"
    if worst_change_points <= -MIN_SOURCE_LOSS_POINTS:
        return f"{subject} {change}, but on one of them it fell by {-worst_change_points:.1f} points.", "caution"
    return f"{subject} {change}.", "good" if has_improved else "plain"

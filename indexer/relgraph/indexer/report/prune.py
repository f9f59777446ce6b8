"""The HTML report of `relgraph prune`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from relgraph.common.pages.renderer import write_page
from relgraph.core.divergence import compute_global_divergence
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.prune_evaluation import Trial, evaluate_pruning
from relgraph.indexer.prune_result import PruneResult, PruneStatus
from relgraph.indexer.report import TEMPLATE_DIRECTORY
from relgraph.indexer.report.figures import ACCENT, ALERT, CAUTION, MUTED, create_plot, to_data_uri
from relgraph.indexer.report.previews import Previews
from relgraph.indexer.report.prune_summary import MIN_CHANGE_POINTS, PruneSummary, build_prune_summary
from relgraph.indexer.report.row_lists import RowList, serialize_row_lists, sort_by_score

MAX_POINTS_PER_LAYER = 2000
"""More points of one color would only saturate the scatter plot."""


def write_prune_report(
    data: Dataset, pruning: PruneResult, path: Path, *, name: str, trials: Sequence[Trial] = ()
) -> tuple[PruneSummary, Previews]:
    """`name` is the data's title. Without `trials` a quick evaluation runs, since pruning can reduce accuracy."""
    is_quick_evaluation = not trials and bool(pruning.is_spurious.any())
    if is_quick_evaluation:
        trials = evaluate_pruning(data, pruning, quick=True)
    summary = pruning.to_summary()
    headline = build_prune_summary(pruning, trials)
    row_data, previews = serialize_row_lists(data, _build_row_lists(pruning), pruning.consensus)
    table_data = {
        "summary": summary,
        "removalGroups": [
            [asdict(group) | {"description": group.description} for group in source.largest_removals]
            for source in pruning.sources
        ],
        "trials": [asdict(trial) for trial in trials],
        "minChangePoints": MIN_CHANGE_POINTS,
        "projections": [_plot_projection(pruning, source_index) for source_index in range(len(pruning.sources))],
    }
    write_page(
        TEMPLATE_DIRECTORY / "prune.html",
        path,
        name=name,
        pruning=pruning,
        summary=summary,
        headline=headline,
        is_quick_evaluation=is_quick_evaluation,
        notes=[*pruning.notes, *previews.notes],
        curve_uri=_plot_divergence_curve(pruning) if len(pruning.curve_removed_counts) > 1 else None,
        data=row_data | table_data,
    )
    return headline, previews


def _build_row_lists(pruning: PruneResult) -> list[RowList]:
    legend = " An arrow points to the label that the other sources give such rows." if pruning.method == "local" else ""
    removed_indices = sort_by_score(-pruning.removal_rank, pruning.is_spurious)
    ranks = pruning.removal_rank[removed_indices]
    conflict_indices = np.flatnonzero(pruning.in_conflict)
    invalid_indices = np.flatnonzero(pruning.statuses == PruneStatus.NON_FINITE_FEATURES)
    return [
        RowList(
            "Removed", f"In the order of removal.{legend}", removed_indices, ranks, "removal {}", shows_suggestions=True
        ),
        RowList(
            "In conflict",
            f"Kept, because neither label has a majority.{legend}",
            conflict_indices,
            shows_suggestions=True,
        ),
        RowList("Invalid", "Kept and not compared, because their features are not finite.", invalid_indices),
    ]


def _plot_divergence_curve(pruning: PruneResult) -> str:
    """Return the plot as a data URI."""
    figure, axes = create_plot(5.5, 2.6)
    axes.plot(pruning.curve_removed_counts, pruning.curve_divergences, color=ACCENT, linewidth=2)
    if pruning.noise_bound is not None:
        axes.axhline(pruning.noise_bound, color=MUTED, linestyle=":", label="sampling noise")
    removed_count = pruning.is_spurious.sum()
    final_divergence = compute_global_divergence(pruning.pairwise_after)
    axes.plot(removed_count, final_divergence, "o", color=ALERT, label=f"stopped at {removed_count:,} rows")
    axes.set(xlabel="rows removed", ylabel="global divergence", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, labelcolor=MUTED, loc="upper right")
    return to_data_uri(figure)


def _plot_projection(pruning: PruneResult, source_index: int) -> str:
    """Return a scatter plot of one source's rows over those of the other sources, as a data URI."""
    figure, axes = create_plot(3, 2.6)
    is_in_source = pruning.source_indices == source_index
    is_in_other_source = ~is_in_source & (pruning.source_indices >= 0)
    is_kept = is_in_source & ~pruning.is_spurious
    layers: list[tuple[np.ndarray, dict[str, Any]]] = [
        (is_in_other_source, {"color": MUTED, "s": 4, "alpha": 0.2, "linewidths": 0}),
        (is_kept & ~pruning.in_conflict, {"color": ACCENT, "s": 6, "alpha": 0.7, "linewidths": 0}),
        (is_kept & pruning.in_conflict, {"color": CAUTION, "s": 14, "marker": "^", "linewidths": 0}),
        (is_in_source & pruning.is_spurious, {"color": ALERT, "s": 14, "marker": "x", "linewidths": 0.9}),
    ]
    for row_mask, style in layers:
        sample_indices = np.random.default_rng(0).permutation(np.flatnonzero(row_mask))[:MAX_POINTS_PER_LAYER]
        axes.scatter(*pruning.points[sample_indices].T, **style)
    # Every source's plot gets the same limits, so that they can be compared.
    axes.update_datalim([np.nanmin(pruning.points, axis=0), np.nanmax(pruning.points, axis=0)])
    axes.set_axis_off()
    return to_data_uri(figure)

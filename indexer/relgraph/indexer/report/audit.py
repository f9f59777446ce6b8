"""The report of `relgraph audit`."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from relgraph.common.pages.renderer import write_page
from relgraph.core.rows import FIRST_INVALID_STATUS
from relgraph.indexer.audit import Audit
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.files.spreadsheets import CONVERTIBLE_REGEX, create_escape_regex
from relgraph.indexer.files.text_formats import FORMULA_REGEX
from relgraph.indexer.report import TEMPLATE_DIRECTORY
from relgraph.indexer.report.figures import ACCENT, ALERT, CAUTION, create_plot, to_data_uri
from relgraph.indexer.report.findings import AuditFindings
from relgraph.indexer.report.previews import Previews
from relgraph.indexer.report.row_lists import serialize_row_lists

HISTOGRAM_BIN_COUNT = 40


def write_audit_report(audit: Audit, path: Path, *, name: str) -> Previews:
    """`name` identifies the data in the title. The result says which previews could not be shown."""
    data = audit.data
    findings = AuditFindings(audit)
    is_flagged = audit.scores["is_label_error"]
    label_scores = audit.scores["label_score"]
    flagged_scores = np.where(is_flagged, label_scores, np.nan)
    is_listed_outlier = np.isin(np.arange(len(data)), findings.outlier_rows)
    is_unusual = is_listed_outlier | (audit.scores["status"] >= FIRST_INVALID_STATUS)
    row_data, previews = serialize_row_lists(
        data, findings.build_row_lists(), audit.scores["suggested_label"], flagged_scores, is_unusual
    )
    review_data = _build_review_data(data, name, row_data["rows"]["id"])

    notes = [*previews.notes, *findings.list_notes()]
    if (data.changed_label_count or 0) > len(review_data["earlierDecisions"]):
        notes.append(
            "This audit took labels from a table that does not mark them as confirmed. The saved decisions omit "
            "them, so merge the two tables before the next audit."
        )
    source_noise = findings.compute_source_noise()
    confused_pairs = findings.count_confused_pairs()
    noise_data = {"classes": findings.compute_class_noise(), "pairs": confused_pairs, "sources": source_noise}
    write_page(
        TEMPLATE_DIRECTORY / "audit.html",
        path,
        name=name,
        summary=audit.to_summary(),
        notes=notes,
        has_previews=data.previews is not None or data.table is not None,
        top_pair=confused_pairs[0] if confused_pairs else None,
        noisy_source=findings.find_noisy_source(source_noise),
        data=row_data | {"review": review_data, "noise": noise_data},
        label_plot=_plot_histogram(label_scores, is_flagged, ALERT, "label_score", score_range=(0, 1)),
        outlier_plot=_plot_histogram(audit.scores["outlier_score"], is_listed_outlier, CAUTION, "outlier_score"),
    )
    return previews


def _build_review_data(data: Dataset, name: str, listed_ids: list[str]) -> dict[str, Any]:
    """Return the input of the review's scripts. Ids are stripped of whitespace, as in the join of a labels table."""
    ids = [row_id.strip() for row_id in data.ids]
    # The next audit takes only one labels table, so the saved file must repeat the decisions that this one was given.
    confirmed_rows = np.flatnonzero(() if data.is_confirmed is None else data.is_confirmed)
    earlier_decisions = list({ids[row]: int(data.labels[row]) for row in confirmed_rows}.items())
    external_labels = {**data.other_decisions, **dict.fromkeys(map(str.strip, data.dropped_ids))}
    external_records = [
        {"id": row_id, "label": label or "", "isDropped": label is None} for row_id, label in external_labels.items()
    ]
    class_names = [*map(str, data.classes.labels), *filter(None, external_labels.values())]
    fingerprint = json.dumps([name, ids, data.classes.labels.tolist(), earlier_decisions]).encode()
    id_counts = Counter(ids)
    repeated_ids = [row_id for row_id in dict.fromkeys(map(str.strip, listed_ids)) if id_counts[row_id] > 1]
    return {
        "storageKey": hashlib.sha256(fingerprint + data.labels.tobytes()).hexdigest(),
        "earlierDecisions": earlier_decisions,
        "externalRecords": external_records,
        # Confirmed labels come either from a labels table or from a store.
        "isStore": data.is_confirmed is not None and data.changed_label_count is None,
        "repeatedIdCounts": [(row_id, id_counts[row_id]) for row_id in repeated_ids],
        "formulaRegex": FORMULA_REGEX,
        "convertibleRegex": CONVERTIBLE_REGEX,
        "idEscapeRegex": create_escape_regex([*ids, *external_labels]),
        "labelEscapeRegex": create_escape_regex(class_names),
    }


def _plot_histogram(
    scores: np.ndarray,
    is_highlighted: np.ndarray,
    highlight_color: str,
    score_name: str,
    score_range: tuple[float, float] | None = None,
) -> str:
    """Return a data URI. The count axis is logarithmic, because the highlighted rows are few."""
    figure, axes = create_plot(5, 2.3)
    is_finite = np.isfinite(scores)
    bin_edges = np.histogram_bin_edges(scores[is_finite].astype(np.float64), HISTOGRAM_BIN_COUNT, score_range)
    layers = [scores[is_finite & is_highlighted], scores[is_finite & ~is_highlighted]]
    axes.hist(layers, bin_edges.tolist(), stacked=True, log=True, color=[highlight_color, ACCENT], rwidth=0.9)
    axes.set(xlabel=score_name, ylabel="rows", ylim=(0.5, None))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(which="minor", length=0)
    return to_data_uri(figure)

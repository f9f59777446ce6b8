"""The values of a table's listed rows, and the columns that make an outlier unusual."""

from dataclasses import replace
from typing import Any

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.cells import format_cell
from relgraph.common.inputs.tables import Column, FeatureTable, TextColumn
from relgraph.core.errors import InputError
from relgraph.core.fitting.table_schema import MIN_INFERENCE_ROWS, is_table
from relgraph.core.model.table_encoder import TableEncoder
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.encoding import encode_training_data

MAX_CELL_COUNT = 500_000
"""Only the top rows of each list have their values if there would be more."""
MAX_CELL_LENGTH = 60
MAX_REFERENCE_ROWS = 20_000
RIDGE = 0.05
"""It is added to the variance of each encoded feature."""
MIN_UNUSUAL_CONTRIBUTION = 6
"""A column's part of a row's squared Mahalanobis distance. That of one standard deviation is 1."""
MIN_UNUSUAL_FRACTION = 0.25
"""Of the largest contribution to the row's distance."""
MAX_UNUSUAL_COLUMNS = 3


def serialize_cells(data: Dataset, rows: np.ndarray, is_outlier: np.ndarray) -> dict[str, Any] | None:
    """Return the page's JSON data for the first of `rows`, or None unless the features are a table.

    `is_outlier` is (n,). Those rows get their unusual columns, relative to the others.
    """
    has_table = data.table is not None if data.is_encoded else is_table(data.raw_features, data.feature_names)
    if not has_table:
        return None
    column_count = data.raw_features.shape[1]
    rows = rows[: MAX_CELL_COUNT // column_count]
    table = FeatureTable.from_features(data.raw_features[rows])
    outlier_positions = np.flatnonzero(is_outlier[rows])
    unusual_columns = _find_unusual_columns(data, table[outlier_positions], np.flatnonzero(~is_outlier))
    return {
        "names": list(data.feature_names) or [f"column {index}" for index in range(column_count)],
        "values": list(map(_format_column, table.columns)),
        "unusual": dict(zip(outlier_positions.tolist(), unusual_columns, strict=False)),
    }


def _format_column(column: Column) -> list[str]:
    if isinstance(column, TextColumn):
        texts = [text if len(text) <= MAX_CELL_LENGTH else text[:MAX_CELL_LENGTH] + "…" for text in column.texts]
        return [texts[code] for code in column.codes.tolist()]
    return [format_cell(value if value.is_integer() else float(f"{value:.7g}")) for value in column.tolist()]


def _find_unusual_columns(data: Dataset, outliers: FeatureTable, inlier_rows: np.ndarray) -> list[list[int]]:
    """Return each outlier's column indices, the most unusual first. The list is empty without enough other rows.

    The encoder is fitted to the inliers alone, since a report on a server's scores has no access to the store.
    """
    if len(inlier_rows) < MIN_INFERENCE_ROWS or not len(outliers):
        return []
    inliers = data[inlier_rows[:: 1 + len(inlier_rows) // MAX_REFERENCE_ROWS]]
    try:
        inliers = encode_training_data(replace(inliers, is_encoded=False, encoder=None))
        if inliers.encoder is None:
            return []
        contributions = _compute_contributions(inliers.encoder, inliers.features, outliers)
    except BadRequest, InputError:  # The store's schema was declared, and this one cannot be inferred.
        return []
    thresholds = np.maximum(MIN_UNUSUAL_CONTRIBUTION, MIN_UNUSUAL_FRACTION * contributions.max(1))
    ranked_columns = np.argsort(-contributions, axis=1)[:, :MAX_UNUSUAL_COLUMNS]
    return [
        columns[row_contributions[columns] >= threshold].tolist()
        for columns, row_contributions, threshold in zip(ranked_columns, contributions, thresholds, strict=True)
    ]


def _compute_contributions(encoder: TableEncoder, inlier_features: np.ndarray, outliers: FeatureTable) -> np.ndarray:
    """Split each outlier's squared Mahalanobis distance among the columns. A value that is invalid gets infinity."""
    inlier_features = inlier_features[np.isfinite(inlier_features).all(1), :-1]
    deviations = encoder.encode_features(outliers)[:, :-1] - inlier_features.mean(0)
    is_invalid = ~np.isfinite(deviations)
    deviations[is_invalid] = 0
    covariance = np.cov(inlier_features, rowvar=False) + RIDGE * np.eye(deviations.shape[1])
    feature_contributions = np.where(is_invalid, np.inf, deviations * np.linalg.solve(covariance, deviations.T).T)
    contributions = np.zeros(outliers.shape)
    np.add.at(contributions.T, encoder.column_indices, feature_contributions.T)
    return contributions

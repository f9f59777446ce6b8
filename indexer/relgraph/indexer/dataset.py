"""`Dataset`, the in-memory form of a user's data that every command works on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from relgraph.common.errors import BadRequest
from relgraph.common.inputs.tables import Features, FeatureTable, reorder_columns
from relgraph.core.classes import Classes
from relgraph.core.errors import InputError

if TYPE_CHECKING:  # Reading a file must not import numba.
    from relgraph.core.model.table_encoder import TableEncoder

MAX_EXAMPLE_ID_COUNT = 5
COLUMN_DECLARATIONS = ("numeric", "categorical", "date", "ignore")
"""The options that override the inferred types of a table's columns."""


@dataclass(frozen=True)
class Dataset:
    """The shapes are consistent, but values are not validated: an invalid row gets a status when it is scored."""

    features: np.ndarray
    """(n, d) float32. Until a `table` is encoded, its text columns are NaN here."""
    probs: np.ndarray | None
    """(n, C) float32."""
    labels: np.ndarray
    """(n,) int64 class indices: `UNLABELLED` for a missing label, and `classes.count` for an unknown one."""
    classes: Classes
    ids: np.ndarray
    """(n,) `str` objects. They default to row numbers."""
    sources: np.ndarray | None = None
    """(n,) `str` objects."""
    previews: np.ndarray | None = None
    """(n,) `str` objects: a text, or the path of an image."""
    folder: Path | None = None
    """The data file's directory, which is the base of relative image paths. None for data from memory."""
    feature_names: Sequence[str] = ()
    """The headers of the features, if they were separate columns of a table."""
    raw_labels: np.ndarray | None = None
    """(n,) the labels as the strings that were given. None unless at least one label is unknown."""
    has_ids: bool = True
    """False if `ids` holds the default row numbers."""
    is_confirmed: np.ndarray | None = None
    """(n,) bool: whether a person has reviewed the row's label, which is then treated as correct."""
    changed_label_count: int | None = None
    """The number of labels that a labels table set, replaced or removed. None if there was no such table."""
    dropped_ids: tuple[str, ...] = ()
    """The id of each row that a labels table removed from the data."""
    unmatched_ids: tuple[str, ...] = ()
    """The id of each row of a labels table that matched no row of the data."""
    other_decisions: Mapping[str, str | None] = field(default_factory=dict)
    """Decisions on rows outside the data, which a report copies to its decisions file.

    It maps an id to its label, to "" for an unlabelled row, or to None for a dropped row.
    """

    table: FeatureTable | None = None
    """The user's columns, if `features` does not hold them."""
    column_types: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names or globs that the user has declared for each of `COLUMN_DECLARATIONS`."""
    is_encoded: bool = False
    """Whether `features` is in the form that a store holds."""
    encoder: TableEncoder | None = None
    """The encoder that produced `features`, if they come from a table."""

    @property
    def raw_features(self) -> Features:
        return self.features if self.table is None else self.table

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        selected_arrays: dict[str, Any] = {}
        for dataset_field in fields(self):
            value = getattr(self, dataset_field.name)
            if isinstance(value, np.ndarray | FeatureTable):
                selected_arrays[dataset_field.name] = value[index]
        return replace(self, **selected_arrays)

    def reorder_features(self, feature_names: Sequence[str], optional_names: Collection[str] = ()) -> Self:
        """Reorder the features to match the training data's `feature_names`. Unnamed features keep their order."""
        with as_input_errors():
            reordered = reorder_columns(self.raw_features, self.feature_names, feature_names, optional_names)
        if reordered is self.raw_features:
            return self
        features, table = split_features(reordered)
        return replace(self, features=features, table=table, feature_names=feature_names)

    def summarize_relabelling(self) -> dict[str, Any]:
        """Return the entries of a command's summary that describe the effect of the labels table, if there was one."""
        if self.changed_label_count is None:
            return {}
        summary: dict[str, Any] = {"labels_changed": self.changed_label_count}
        if self.dropped_ids:
            summary["dropped_rows"] = len(self.dropped_ids)
        if self.unmatched_ids:
            summary["unmatched_label_rows"] = len(self.unmatched_ids)
            summary["unmatched_label_ids"] = list(self.unmatched_ids[:MAX_EXAMPLE_ID_COUNT])
        return summary


@np.errstate(over="ignore")
def split_features(features: Features) -> tuple[np.ndarray, FeatureTable | None]:
    """Return the fields `features` and `table` of a `Dataset`."""
    if isinstance(features, np.ndarray):
        return features, None
    missing_values = np.full(len(features), np.nan)
    numeric_columns = [column if isinstance(column, np.ndarray) else missing_values for column in features.columns]
    return FeatureTable(numeric_columns).to_matrix(), features


class LocatedInputError(InputError):
    """An error whose message already names its file, so that `as_input_errors` must not add another location."""


@contextmanager
def as_input_errors(location: object = None) -> Iterator[None]:
    """Convert the input parser's `BadRequest` to the indexer's `InputError`, and prefix messages with `location`."""
    try:
        yield
    except LocatedInputError:
        raise
    except (BadRequest, InputError) as error:
        raise InputError(f"{location}: {error}" if location else str(error)) from error

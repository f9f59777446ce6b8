"""All handling of older drift-state formats."""

from collections.abc import Callable
from typing import Any

import numpy as np

from relgraph.core.drift.columns import ColumnState
from relgraph.core.drift.faults import FaultState
from relgraph.core.drift.monitor import MonitorState
from relgraph.core.store.codecs import Arrays
from relgraph.core.store.migrations.format_1 import add_array, upgrade_baseline
from relgraph.core.store.migrations.format_2 import add_fault_fractions
from relgraph.service.persistence.schema import FAULT_STATE, FORMAT_VERSION, STORED_OBSERVATION_DTYPE

type _Tree = dict[str, Any]

# The sizes and scales of format 2. They are not imported from core, whose constants may change with a later format.
RECENT_ROW_COUNT = 1024
CLEAR_AFTER_ROWS = 128
SKETCH_SHAPE = (32, 256)
ACCURACY_WINDOW_SHAPE = (2, 4096)
RESIDUAL_SCALE = 127
METRIC_BY_DETECTOR_INDEX = {0: "foreign", 3: "wrong_labels"}
"""The degradation metric that corresponds to a sustained alert of a format 1 detector."""


def upgrade_tree(tree: _Tree, arrays: Arrays, version: int) -> _Tree:
    """Convert a file's tree from `version` to the current format. New arrays are added to `arrays`."""
    for older_version in range(version, FORMAT_VERSION):
        tree = MIGRATIONS[older_version](tree, arrays)
    return tree


def restore_column_state(state: MonitorState, feature_count: int) -> None:
    """Complete a state that originates from format 1, whose files do not record the number of features.

    This is a separate step, because erasure rewrites the files of other fits without knowing their feature count.
    """
    if not len(state.columns.last_values):
        state.columns = ColumnState.from_feature_count(feature_count)


def _upgrade_format_1(source: _Tree, arrays: Arrays) -> _Tree:
    accepted_baseline = source["accepted"] and upgrade_baseline(source["accepted"], arrays)
    return source | {
        "monitor": _upgrade_monitor(source["monitor"], arrays),
        "accepted": accepted_baseline,
        "since": source["last_seen"],
        "rows_received": source["monitor"]["rows"],
    }


def _upgrade_monitor(monitor: _Tree, arrays: Arrays) -> _Tree:
    """What format 1 did not track starts empty. A sustained OOD or label alert counts as degraded until re-tested."""
    detectors = monitor["watches"]
    empty = add_array(arrays, [])
    degraded_window = {
        "blocks": empty,
        "pending": empty,
        "classes": empty,
        "harmful": True,
        "excess": 0,
        "threshold": 1,
    }
    metric_windows = {
        METRIC_BY_DETECTOR_INDEX[index]: degraded_window
        for index, detector in enumerate(detectors)
        if index in METRIC_BY_DETECTOR_INDEX and detector["sustained"]
    }
    shift_means = np.hstack([arrays[detector["means"]] for detector in detectors])
    rows_below_threshold = [detector["calm_rows"] if detector["firing"] else CLEAR_AFTER_ROWS for detector in detectors]
    empty_columns = {"last": empty, "sums": empty, "earlier_sums": empty, "streaks": empty}
    return {
        "means": add_array(arrays, shift_means),
        "calm_rows": add_array(arrays, rows_below_threshold),
        "columns": empty_columns | {"moved": False, "broken": False},  # See `restore_column_state`.
        "harms": metric_windows,
        "alerts": [alert | {"columns": []} for alert in monitor["alerts"]],
        "rows": monitor["rows"],
        "explained_rows": monitor["rows"],
        "unlabelled_blocks": 0,
        "recent": _upgrade_recent_rows(monitor, arrays),
        "sketches": {
            "sketches": add_array(arrays, np.full(SKETCH_SHAPE, np.nan)),
            "labels": add_array(arrays, [0] * SKETCH_SHAPE[1]),
            "count": 0,
        },
        "outcomes": {"count": 0, "outcomes": add_array(arrays, np.full(ACCURACY_WINDOW_SHAPE, np.nan))},
        "label_checks": empty,
    }


def _upgrade_recent_rows(monitor: _Tree, arrays: Arrays) -> _Tree:
    old_observations = arrays[monitor["recent"]]
    observations = np.zeros(RECENT_ROW_COUNT, STORED_OBSERVATION_DTYPE)
    for name in ("top_classes", "top_probs", "outlier_p", "label", "label_score"):
        observations[name] = old_observations[name]
    observations["residuals"] = (old_observations["residuals"].astype(float) * RESIDUAL_SCALE).round()
    observations["clear_class"] = -1
    observations["error_score"] = np.nan

    # Format 1 kept every row, so each slot of the ring buffer holds the latest row number that maps to it.
    last_row_number = monitor["rows"] - 1
    ages = (last_row_number - np.arange(RECENT_ROW_COUNT)) % RECENT_ROW_COUNT
    return {
        "count": monitor["rows"],
        "observations": add_array(arrays, observations),
        "numbers": add_array(arrays, (last_row_number - ages).clip(min=0)),
        "ids": monitor["recent_ids"],
        "times": monitor["recent_times"],
    }


def _upgrade_format_2(tree: _Tree, arrays: Arrays) -> _Tree:
    """`tree` is a source or an operator's decision. Format 2 tracked neither faults nor the neighbors' votes."""
    if tree["accepted"]:
        add_fault_fractions(tree["accepted"], arrays)
    if monitor := tree.get("monitor"):
        monitor["faults"] = FAULT_STATE.encode(FaultState(), "faults", arrays)
        old_observations = arrays[monitor["recent"]["observations"]]
        observations = np.zeros(len(old_observations), STORED_OBSERVATION_DTYPE)
        for name in old_observations.dtype.names or ():
            observations[name] = old_observations[name]
        observations["predicted_class_vote"] = np.nan
        monitor["recent"]["observations"] = add_array(arrays, observations)
    return tree


MIGRATIONS: dict[int, Callable[[_Tree, Arrays], _Tree]] = {1: _upgrade_format_1, 2: _upgrade_format_2}
"""Keyed by the version that each converts to the next."""

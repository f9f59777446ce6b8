"""The current format of the drift-state files. A pair maps an attribute to a different key in the file.

Any change to the keys or the types needs a new `FORMAT_VERSION`, and a function in `migrations.MIGRATIONS`.
"""

import numpy as np

from relgraph.core.drift.alerts import Alert
from relgraph.core.drift.columns import ColumnState
from relgraph.core.drift.deduplication import Deduplicator
from relgraph.core.drift.degradation import MetricWindow
from relgraph.core.drift.faults import FaultState
from relgraph.core.drift.metrics import AccuracyWindow, Metric
from relgraph.core.drift.monitor import MonitorState
from relgraph.core.drift.observations import OBSERVATION_DTYPE, RecentRows
from relgraph.core.store.codecs import (
    FLOATS,
    INTEGERS,
    JSON,
    NUMBER,
    STRINGS,
    as_array,
    as_dict,
    as_list,
    as_optional,
    as_record,
)
from relgraph.core.store.schema import BASELINE, DRIFT_KIND
from relgraph.service.sources.registry import OperatorDecision
from relgraph.service.sources.source import SourceState

FORMAT_VERSION = 3

ALERT = as_record(
    Alert,
    kind=DRIFT_KIND,
    firing=JSON,
    sustained=JSON,
    divergence=NUMBER,
    threshold=NUMBER,
    rows_seen=JSON,
    time=NUMBER,
    onset_row=JSON,
    onset_time=NUMBER,
    classes=JSON,
    ids=JSON,
    columns=JSON,
)
METRIC_WINDOW = as_record(
    MetricWindow,
    block_means=("blocks", FLOATS),
    pending_excess=("pending", FLOATS),
    classes=as_array("<i4"),
    is_degraded=("harmful", JSON),
    excess=NUMBER,
    threshold=NUMBER,
)
COLUMN_STATE = as_record(
    ColumnState,
    last_values=("last", FLOATS),
    block_sums=("sums", FLOATS),
    previous_block_sums=("earlier_sums", FLOATS),
    streaks=as_array("i1"),
    is_shifted=("moved", JSON),
    is_broken=("broken", JSON),
)
STORED_OBSERVATION_DTYPE = np.dtype(
    [
        ("top_classes", "<i4", 4),
        ("top_probs", "<f4", 4),
        ("outlier_p", "<f4"),
        ("label", "<i4"),
        ("label_score", "<f4"),
        ("clear_class", "<i4"),
        ("error_score", "<f4"),
        ("residuals", "i1", 64),
        ("predicted_class_vote", "<f4"),
    ]
)
"""numpy converts structured arrays by field position, so the names need not match `OBSERVATION_DTYPE`."""
RECENT_ROWS = as_record(
    RecentRows,
    count=JSON,
    observations=as_array(OBSERVATION_DTYPE, STORED_OBSERVATION_DTYPE),
    row_numbers=("numbers", INTEGERS),
    ids=STRINGS,
    times=as_array("<f8"),
)
FAULT_STATE = as_record(
    FaultState,
    rows_in_block=JSON,
    counts=INTEGERS,
    candidates=FLOATS,
    next_candidates=FLOATS,
    fractions=FLOATS,
    start_rows=INTEGERS,
    start_times=as_array("<f8"),
    is_degraded=as_array(bool),
)
MONITOR = as_record(
    MonitorState,
    shift_means=("means", FLOATS),
    rows_below_threshold=("calm_rows", INTEGERS),
    columns=COLUMN_STATE,
    metric_windows=("harms", as_dict(METRIC_WINDOW, Metric)),
    alerts=as_list(ALERT),
    row_count=("rows", JSON),
    attributed_row_count=("explained_rows", JSON),
    unlabelled_block_count=("unlabelled_blocks", JSON),
    recent=RECENT_ROWS,
    deduplicator=("sketches", as_record(Deduplicator, sketches=FLOATS, labels=INTEGERS, count=JSON)),
    accuracy_window=("outcomes", as_record(AccuracyWindow, count=JSON, outcomes=FLOATS)),
    wrong_label_window=("label_checks", as_array(bool)),
    faults=FAULT_STATE,
)
SOURCE = as_record(
    SourceState,
    name=JSON,
    monitor=MONITOR,
    accepted_baseline=("accepted", as_optional(BASELINE)),
    last_seen_time=("last_seen", NUMBER),
    baseline_start_time=("since", NUMBER),
    received_row_count=("rows_received", JSON),
)
DECISION = as_record(
    OperatorDecision,
    name=JSON,
    time=NUMBER,
    accepted_baseline=("accepted", as_optional(BASELINE)),
    is_pattern=JSON,
)

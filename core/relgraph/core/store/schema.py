"""Format 3 of the store. A `(key, codec)` pair gives the key in the file where it differs from the attribute's name.

Changing a key or a codec requires a new `manifest.FORMAT_VERSION`, and a migration for older stores.
"""

from relgraph.core.classes import Classes
from relgraph.core.drift.alerts import DriftKind
from relgraph.core.drift.baseline import Baseline
from relgraph.core.drift.columns import ColumnBaseline, ColumnProfile
from relgraph.core.drift.degradation import MetricBaseline
from relgraph.core.drift.mean_shift import ShiftBaseline
from relgraph.core.drift.metrics import Metric
from relgraph.core.graph.kernel import Kernel
from relgraph.core.graph.maxcut import Cut
from relgraph.core.model.calibration import Calibration, CalibrationSet, ScoreCalibration
from relgraph.core.model.features import FeatureScaler
from relgraph.core.model.model import Head, Model, Settings
from relgraph.core.model.noise import NoiseModel
from relgraph.core.model.projection import Projection
from relgraph.core.model.table_encoder import (
    CategoryEncoder,
    ColumnType,
    NumberEncoder,
    TableColumn,
    TableEncoder,
    TableKind,
)
from relgraph.core.model.trees import TreeHead
from relgraph.core.model.whitening import Whitening
from relgraph.core.rows import Rows
from relgraph.core.scores.confusion import ConfusionMatrix
from relgraph.core.scores.error import ErrorModel
from relgraph.core.scores.ood_examples import OodExampleModel, OodExamples
from relgraph.core.scores.outlier import OutlierModel
from relgraph.core.store.codecs import (
    BOOLEANS,
    DOUBLES,
    FLOATS,
    INTEGERS,
    JSON,
    NUMBER,
    STRINGS,
    Codec,
    as_dict,
    as_json,
    as_list,
    as_optional,
    as_record,
)
from relgraph.core.store.lineage import Lineage

ROWS = as_record(Rows, features=FLOATS, probs=FLOATS, labels=INTEGERS)
NOISE_MODEL = as_record(
    NoiseModel,
    confusion=as_record(ConfusionMatrix, floors=FLOATS, cells=INTEGERS, excess=FLOATS),
    has_min_support=("judged", BOOLEANS),
    rate=NUMBER,
    logit_offset=("offset", NUMBER),
    vote_weight=NUMBER,
)

SETTINGS = as_record(
    Settings,
    kernel=as_record(Kernel, temperature=NUMBER, cutoff=NUMBER, similarity=JSON, gamma=NUMBER, use_probs=JSON),
    outlier_temperature=NUMBER,
    penalty=NUMBER,
    reference_size=JSON,
    keep_flagged=JSON,
    exact=JSON,
)
WHITENING = as_record(
    Whitening,
    scaler=("scales", as_record(FeatureScaler, low=FLOATS, high=FLOATS, factors=FLOATS)),
    mean=FLOATS,
    matrix=FLOATS,
    duplicate_radius=("copy_radius", NUMBER),
)
PROJECTION = as_record(
    Projection,
    whitening=WHITENING,
    origin=FLOATS,
    centers=("centres", FLOATS),
    mean_directions=FLOATS,
    regression=FLOATS,
)
OUTLIER_MODEL = as_record(
    OutlierModel,
    weights=FLOATS,
    penalty_thresholds=("limits", FLOATS),
    penalties=FLOATS,
    class_shifts=("shifts", FLOATS),
)
OOD_EXAMPLE_MODEL = as_record(
    OodExampleModel,
    examples=as_record(OodExamples, rows=ROWS, ids=STRINGS),
    example_vectors=("directions", FLOATS),
    discriminant=FLOATS,
    signal_means=("usual", FLOATS),
    weights=FLOATS,
)
LINEAR_HEAD = as_record(Head, weight=FLOATS, bias=FLOATS, is_fitted=("fitted", JSON))
TREE_HEAD = as_record(TreeHead, bias=FLOATS, roots=INTEGERS, split_features=INTEGERS, values=FLOATS, children=INTEGERS)
HEAD = Codec(
    lambda head, path, arrays: (TREE_HEAD if isinstance(head, TreeHead) else LINEAR_HEAD).encode(head, path, arrays),
    lambda stored, arrays: (TREE_HEAD if "roots" in stored else LINEAR_HEAD).decode(stored, arrays),
)
TABLE_COLUMN = as_record(
    TableColumn,
    name=JSON,
    type=as_json(ColumnType),
    reason=JSON,
    date_order=JSON,
    number_encoder=as_optional(
        as_record(NumberEncoder, knots=DOUBLES, knot_outputs=DOUBLES, sentinels=DOUBLES, allows_missing=JSON)
    ),
    category_encoder=as_optional(
        as_record(CategoryEncoder, frequent_digests=INTEGERS, rare_digests=INTEGERS, unseen_distance=NUMBER)
    ),
)
MODEL = as_record(
    Model,
    model_id=("id", JSON),
    classes=as_record(Classes, count=JSON, names=JSON, numbers=JSON, outputs=JSON),
    feature_names=JSON,
    settings=SETTINGS,
    projection=PROJECTION,
    outlier_model=("outlier_scale", OUTLIER_MODEL),
    noise_model=("noise", NOISE_MODEL),
    head=as_optional(HEAD),
    ood_example_model=("lesson", as_optional(OOD_EXAMPLE_MODEL)),
    imputation_values=("gap_fillers", as_optional(FLOATS)),
    encoder=as_optional(as_record(TableEncoder, columns=as_list(TABLE_COLUMN), kind=as_json(TableKind))),
)

DRIFT_KIND = as_json(DriftKind, int)
SHIFT_BASELINE = as_record(
    ShiftBaseline,
    kind=DRIFT_KIND,
    mean=FLOATS,
    std=("spread", FLOATS),
    thresholds=FLOATS,
    clear_thresholds=("clear_below", FLOATS),
)
METRIC_BASELINE = as_record(
    MetricBaseline,
    means=FLOATS,
    mean_variances=("mean_errors", FLOATS),
    row_variances=("variances", FLOATS),
    class_fractions=("shares", FLOATS),
    tolerance=("allowance", NUMBER),
)
COLUMN_BASELINE = as_record(
    ColumnBaseline,
    mean_deviation=("shift", FLOATS),
    variance=FLOATS,
    out_of_range_fraction=("outside", FLOATS),
    change_ratio=FLOATS,
)
BASELINE = as_record(
    Baseline,
    shifts=("signals", as_list(SHIFT_BASELINE)),
    metrics=("harms", as_dict(METRIC_BASELINE, Metric)),
    columns=as_optional(COLUMN_BASELINE),
    fault_fractions=FLOATS,
)
COLUMN_PROFILE = as_record(
    ColumnProfile,
    low=FLOATS,
    high=FLOATS,
    clip_low=("body_start", FLOATS),
    scale=("body_factor", FLOATS),
    class_means=("class_levels", FLOATS),
    class_change_rates=FLOATS,
    std=("spread", FLOATS),
)
SCORE_CALIBRATION = as_record(
    ScoreCalibration,
    outlier_scores=FLOATS,
    noise_model=("noise", NOISE_MODEL),
    confident_margins=("clear_above", FLOATS),
    error_model=("errors", as_optional(as_record(ErrorModel, weights=FLOATS, estimate_offset=NUMBER))),
)
CALIBRATION = as_record(
    Calibration,
    calibration_set=(
        "given",
        as_record(
            CalibrationSet,
            rows=ROWS,
            sources=STRINGS,
            ids=STRINGS,
            is_held_out=BOOLEANS,
            is_confirmed=BOOLEANS,
            false_alarm_rows=JSON,
        ),
    ),
    method=JSON,
    scores=("calibration", SCORE_CALIBRATION),
    column_profile=("profile", COLUMN_PROFILE),
    baseline=BASELINE,
    source_baselines=as_dict(BASELINE),
)

LINEAGE = as_record(
    Lineage,
    revision=JSON,
    received_row_count=("given_rows", JSON),
    fitted_row_count=("fitted_rows", JSON),
    changed_row_count=("changed_rows", JSON),
    added_outlier_count=("unusual_rows", JSON),
    absent_digests=("absent", INTEGERS),
)

# A segment has three files: the FAISS index, the large and immutable SEGMENT, and LABELS, which every update replaces.
SEGMENT = as_record(
    dict,
    nodes=as_record(dict, features=FLOATS, probs=FLOATS),
    norms=("lengths", FLOATS),
    ids=STRINGS,
    row_numbers=("serials", INTEGERS),
    tile_max_probs=("ceilings", FLOATS),
    whitened_norms=("whitened_lengths", FLOATS),
    row_entries=("entries", INTEGERS),
)
LABELS = as_record(
    dict,
    nodes=as_record(dict, labels=INTEGERS),
    is_confirmed=("confirmed", BOOLEANS),
    cut=as_record(Cut, signs=("sides", FLOATS), gains=FLOATS),
    reference_positions=("reference", INTEGERS),
    entry_positions=("indexed", INTEGERS),
)

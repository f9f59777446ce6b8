from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RowStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROW_STATUS_UNSPECIFIED: _ClassVar[RowStatus]
    ROW_STATUS_OK: _ClassVar[RowStatus]
    ROW_STATUS_LOW_SUPPORT: _ClassVar[RowStatus]
    ROW_STATUS_UNKNOWN_LABEL: _ClassVar[RowStatus]
    ROW_STATUS_NON_FINITE_FEATURES: _ClassVar[RowStatus]
    ROW_STATUS_ZERO_FEATURES: _ClassVar[RowStatus]
    ROW_STATUS_INVALID_PROBS: _ClassVar[RowStatus]

class DriftKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DRIFT_KIND_UNSPECIFIED: _ClassVar[DriftKind]
    DRIFT_KIND_FOREIGN: _ClassVar[DriftKind]
    DRIFT_KIND_FEATURES: _ClassVar[DriftKind]
    DRIFT_KIND_CLASS_MIX: _ClassVar[DriftKind]
    DRIFT_KIND_LABELS: _ClassVar[DriftKind]

class SourceState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SOURCE_STATE_UNSPECIFIED: _ClassVar[SourceState]
    SOURCE_STATE_WARMING_UP: _ClassVar[SourceState]
    SOURCE_STATE_OK: _ClassVar[SourceState]
    SOURCE_STATE_DRIFTING: _ClassVar[SourceState]
    SOURCE_STATE_STALE: _ClassVar[SourceState]
ROW_STATUS_UNSPECIFIED: RowStatus
ROW_STATUS_OK: RowStatus
ROW_STATUS_LOW_SUPPORT: RowStatus
ROW_STATUS_UNKNOWN_LABEL: RowStatus
ROW_STATUS_NON_FINITE_FEATURES: RowStatus
ROW_STATUS_ZERO_FEATURES: RowStatus
ROW_STATUS_INVALID_PROBS: RowStatus
DRIFT_KIND_UNSPECIFIED: DriftKind
DRIFT_KIND_FOREIGN: DriftKind
DRIFT_KIND_FEATURES: DriftKind
DRIFT_KIND_CLASS_MIX: DriftKind
DRIFT_KIND_LABELS: DriftKind
SOURCE_STATE_UNSPECIFIED: SourceState
SOURCE_STATE_WARMING_UP: SourceState
SOURCE_STATE_OK: SourceState
SOURCE_STATE_DRIFTING: SourceState
SOURCE_STATE_STALE: SourceState

class Matrix(_message.Message):
    __slots__ = ("data", "values", "columns", "headers")
    DATA_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    columns: int
    headers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, data: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ..., columns: _Optional[int] = ..., headers: _Optional[_Iterable[str]] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("columns",)
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "numbers", "texts", "text_indices")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    TEXT_INDICES_FIELD_NUMBER: _ClassVar[int]
    name: str
    numbers: _containers.RepeatedScalarFieldContainer[float]
    texts: _containers.RepeatedScalarFieldContainer[str]
    text_indices: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., numbers: _Optional[_Iterable[float]] = ..., texts: _Optional[_Iterable[str]] = ..., text_indices: _Optional[_Iterable[int]] = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("numbers", "names", "columns", "missing", "headers")
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[int]
    missing: _containers.RepeatedScalarFieldContainer[int]
    headers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, numbers: _Optional[_Iterable[int]] = ..., names: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[int]] = ..., missing: _Optional[_Iterable[int]] = ..., headers: _Optional[_Iterable[str]] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("features", "table", "probs", "labels", "ids", "source", "conflicts", "alpha", "skip_drift", "model_id", "delivery")
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PROBS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CONFLICTS_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    SKIP_DRIFT_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    features: Matrix
    table: Table
    probs: Matrix
    labels: Labels
    ids: _containers.RepeatedScalarFieldContainer[str]
    source: str
    conflicts: int
    alpha: float
    skip_drift: bool
    model_id: str
    delivery: DeliveryPart
    def __init__(self, features: _Optional[_Union[Matrix, _Mapping]] = ..., table: _Optional[_Union[Table, _Mapping]] = ..., probs: _Optional[_Union[Matrix, _Mapping]] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., ids: _Optional[_Iterable[str]] = ..., source: _Optional[str] = ..., conflicts: _Optional[int] = ..., alpha: _Optional[float] = ..., skip_drift: _Optional[bool] = ..., model_id: _Optional[str] = ..., delivery: _Optional[_Union[DeliveryPart, _Mapping]] = ...) -> None: ...

class DeliveryPart(_message.Message):
    __slots__ = ("sources", "last")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedScalarFieldContainer[str]
    last: bool
    def __init__(self, sources: _Optional[_Iterable[str]] = ..., last: _Optional[bool] = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ("status", "outlier_score", "outlier_p", "is_outlier", "label_score", "is_label_error", "suggested_label", "relation_outlier", "cut_score", "conflicts", "alerts", "store_id", "duplicate_of", "error_score", "unwatched", "summaries", "revision", "replica")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    OUTLIER_SCORE_FIELD_NUMBER: _ClassVar[int]
    OUTLIER_P_FIELD_NUMBER: _ClassVar[int]
    IS_OUTLIER_FIELD_NUMBER: _ClassVar[int]
    LABEL_SCORE_FIELD_NUMBER: _ClassVar[int]
    IS_LABEL_ERROR_FIELD_NUMBER: _ClassVar[int]
    SUGGESTED_LABEL_FIELD_NUMBER: _ClassVar[int]
    RELATION_OUTLIER_FIELD_NUMBER: _ClassVar[int]
    CUT_SCORE_FIELD_NUMBER: _ClassVar[int]
    CONFLICTS_FIELD_NUMBER: _ClassVar[int]
    ALERTS_FIELD_NUMBER: _ClassVar[int]
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    DUPLICATE_OF_FIELD_NUMBER: _ClassVar[int]
    ERROR_SCORE_FIELD_NUMBER: _ClassVar[int]
    UNWATCHED_FIELD_NUMBER: _ClassVar[int]
    SUMMARIES_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    status: _containers.RepeatedScalarFieldContainer[RowStatus]
    outlier_score: _containers.RepeatedScalarFieldContainer[float]
    outlier_p: _containers.RepeatedScalarFieldContainer[float]
    is_outlier: _containers.RepeatedScalarFieldContainer[bool]
    label_score: _containers.RepeatedScalarFieldContainer[float]
    is_label_error: _containers.RepeatedScalarFieldContainer[bool]
    suggested_label: Labels
    relation_outlier: _containers.RepeatedScalarFieldContainer[float]
    cut_score: _containers.RepeatedScalarFieldContainer[float]
    conflicts: Conflicts
    alerts: _containers.RepeatedCompositeFieldContainer[DriftAlert]
    store_id: str
    duplicate_of: _containers.RepeatedScalarFieldContainer[str]
    error_score: _containers.RepeatedScalarFieldContainer[float]
    unwatched: bool
    summaries: _containers.RepeatedCompositeFieldContainer[SourceSummary]
    revision: int
    replica: str
    def __init__(self, status: _Optional[_Iterable[_Union[RowStatus, str]]] = ..., outlier_score: _Optional[_Iterable[float]] = ..., outlier_p: _Optional[_Iterable[float]] = ..., is_outlier: _Optional[_Iterable[bool]] = ..., label_score: _Optional[_Iterable[float]] = ..., is_label_error: _Optional[_Iterable[bool]] = ..., suggested_label: _Optional[_Union[Labels, _Mapping]] = ..., relation_outlier: _Optional[_Iterable[float]] = ..., cut_score: _Optional[_Iterable[float]] = ..., conflicts: _Optional[_Union[Conflicts, _Mapping]] = ..., alerts: _Optional[_Iterable[_Union[DriftAlert, _Mapping]]] = ..., store_id: _Optional[str] = ..., duplicate_of: _Optional[_Iterable[str]] = ..., error_score: _Optional[_Iterable[float]] = ..., unwatched: _Optional[bool] = ..., summaries: _Optional[_Iterable[_Union[SourceSummary, _Mapping]]] = ..., revision: _Optional[int] = ..., replica: _Optional[str] = ...) -> None: ...

class SourceSummary(_message.Message):
    __slots__ = ("source", "harms", "rows", "invalid_rows", "outliers", "expected_outliers", "labelled_rows", "label_errors", "training_copies", "repeats", "columns", "estimated_accuracy", "measured_accuracy", "wrong_label_rate", "wrong_label_interval")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    HARMS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    INVALID_ROWS_FIELD_NUMBER: _ClassVar[int]
    OUTLIERS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_OUTLIERS_FIELD_NUMBER: _ClassVar[int]
    LABELLED_ROWS_FIELD_NUMBER: _ClassVar[int]
    LABEL_ERRORS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_COPIES_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    MEASURED_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    WRONG_LABEL_RATE_FIELD_NUMBER: _ClassVar[int]
    WRONG_LABEL_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    source: str
    harms: _containers.RepeatedScalarFieldContainer[str]
    rows: int
    invalid_rows: int
    outliers: int
    expected_outliers: float
    labelled_rows: int
    label_errors: int
    training_copies: int
    repeats: int
    columns: Labels
    estimated_accuracy: float
    measured_accuracy: float
    wrong_label_rate: float
    wrong_label_interval: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, source: _Optional[str] = ..., harms: _Optional[_Iterable[str]] = ..., rows: _Optional[int] = ..., invalid_rows: _Optional[int] = ..., outliers: _Optional[int] = ..., expected_outliers: _Optional[float] = ..., labelled_rows: _Optional[int] = ..., label_errors: _Optional[int] = ..., training_copies: _Optional[int] = ..., repeats: _Optional[int] = ..., columns: _Optional[_Union[Labels, _Mapping]] = ..., estimated_accuracy: _Optional[float] = ..., measured_accuracy: _Optional[float] = ..., wrong_label_rate: _Optional[float] = ..., wrong_label_interval: _Optional[_Iterable[float]] = ...) -> None: ...

class Conflicts(_message.Message):
    __slots__ = ("counts", "ids", "labels", "relations")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    RELATIONS_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    labels: Labels
    relations: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., ids: _Optional[_Iterable[str]] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., relations: _Optional[_Iterable[float]] = ...) -> None: ...

class ScoreStreamRequest(_message.Message):
    __slots__ = ("request",)
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    request: ScoreRequest
    def __init__(self, request: _Optional[_Union[ScoreRequest, _Mapping]] = ...) -> None: ...

class ScoreStreamResponse(_message.Message):
    __slots__ = ("response",)
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    response: ScoreResponse
    def __init__(self, response: _Optional[_Union[ScoreResponse, _Mapping]] = ...) -> None: ...

class DriftAlert(_message.Message):
    __slots__ = ("source", "kind", "firing", "sustained", "divergence", "threshold", "rows_seen", "time", "onset_row", "onset_time", "classes", "ids", "replica", "kind_name", "columns", "ended_by")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    FIRING_FIELD_NUMBER: _ClassVar[int]
    SUSTAINED_FIELD_NUMBER: _ClassVar[int]
    DIVERGENCE_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    ROWS_SEEN_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    ONSET_ROW_FIELD_NUMBER: _ClassVar[int]
    ONSET_TIME_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    KIND_NAME_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ENDED_BY_FIELD_NUMBER: _ClassVar[int]
    source: str
    kind: DriftKind
    firing: bool
    sustained: bool
    divergence: float
    threshold: float
    rows_seen: int
    time: float
    onset_row: int
    onset_time: float
    classes: Labels
    ids: _containers.RepeatedScalarFieldContainer[str]
    replica: str
    kind_name: str
    columns: Labels
    ended_by: str
    def __init__(self, source: _Optional[str] = ..., kind: _Optional[_Union[DriftKind, str]] = ..., firing: _Optional[bool] = ..., sustained: _Optional[bool] = ..., divergence: _Optional[float] = ..., threshold: _Optional[float] = ..., rows_seen: _Optional[int] = ..., time: _Optional[float] = ..., onset_row: _Optional[int] = ..., onset_time: _Optional[float] = ..., classes: _Optional[_Union[Labels, _Mapping]] = ..., ids: _Optional[_Iterable[str]] = ..., replica: _Optional[str] = ..., kind_name: _Optional[str] = ..., columns: _Optional[_Union[Labels, _Mapping]] = ..., ended_by: _Optional[str] = ...) -> None: ...

class DriftReading(_message.Message):
    __slots__ = ("kind", "divergence", "threshold", "firing", "sustained", "kind_name")
    KIND_FIELD_NUMBER: _ClassVar[int]
    DIVERGENCE_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    FIRING_FIELD_NUMBER: _ClassVar[int]
    SUSTAINED_FIELD_NUMBER: _ClassVar[int]
    KIND_NAME_FIELD_NUMBER: _ClassVar[int]
    kind: DriftKind
    divergence: float
    threshold: float
    firing: bool
    sustained: bool
    kind_name: str
    def __init__(self, kind: _Optional[_Union[DriftKind, str]] = ..., divergence: _Optional[float] = ..., threshold: _Optional[float] = ..., firing: _Optional[bool] = ..., sustained: _Optional[bool] = ..., kind_name: _Optional[str] = ...) -> None: ...

class SourceStatus(_message.Message):
    __slots__ = ("source", "state", "rows_seen", "last_seen", "own_baseline", "divergence", "divergence_from_others", "readings", "alerts", "invalid_rows", "estimated_accuracy", "measured_accuracy", "wrong_label_rate", "wrong_label_interval")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ROWS_SEEN_FIELD_NUMBER: _ClassVar[int]
    LAST_SEEN_FIELD_NUMBER: _ClassVar[int]
    OWN_BASELINE_FIELD_NUMBER: _ClassVar[int]
    DIVERGENCE_FIELD_NUMBER: _ClassVar[int]
    DIVERGENCE_FROM_OTHERS_FIELD_NUMBER: _ClassVar[int]
    READINGS_FIELD_NUMBER: _ClassVar[int]
    ALERTS_FIELD_NUMBER: _ClassVar[int]
    INVALID_ROWS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    MEASURED_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    WRONG_LABEL_RATE_FIELD_NUMBER: _ClassVar[int]
    WRONG_LABEL_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    source: str
    state: SourceState
    rows_seen: int
    last_seen: float
    own_baseline: bool
    divergence: float
    divergence_from_others: float
    readings: _containers.RepeatedCompositeFieldContainer[DriftReading]
    alerts: _containers.RepeatedCompositeFieldContainer[DriftAlert]
    invalid_rows: int
    estimated_accuracy: float
    measured_accuracy: float
    wrong_label_rate: float
    wrong_label_interval: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, source: _Optional[str] = ..., state: _Optional[_Union[SourceState, str]] = ..., rows_seen: _Optional[int] = ..., last_seen: _Optional[float] = ..., own_baseline: _Optional[bool] = ..., divergence: _Optional[float] = ..., divergence_from_others: _Optional[float] = ..., readings: _Optional[_Iterable[_Union[DriftReading, _Mapping]]] = ..., alerts: _Optional[_Iterable[_Union[DriftAlert, _Mapping]]] = ..., invalid_rows: _Optional[int] = ..., estimated_accuracy: _Optional[float] = ..., measured_accuracy: _Optional[float] = ..., wrong_label_rate: _Optional[float] = ..., wrong_label_interval: _Optional[_Iterable[float]] = ...) -> None: ...

class GetDriftRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetDriftResponse(_message.Message):
    __slots__ = ("sources", "global_divergence", "replica")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_DIVERGENCE_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedCompositeFieldContainer[SourceStatus]
    global_divergence: float
    replica: str
    def __init__(self, sources: _Optional[_Iterable[_Union[SourceStatus, _Mapping]]] = ..., global_divergence: _Optional[float] = ..., replica: _Optional[str] = ...) -> None: ...

class WatchDriftRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchDriftResponse(_message.Message):
    __slots__ = ("alert",)
    ALERT_FIELD_NUMBER: _ClassVar[int]
    alert: DriftAlert
    def __init__(self, alert: _Optional[_Union[DriftAlert, _Mapping]] = ...) -> None: ...

class GetHistoryRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetHistoryResponse(_message.Message):
    __slots__ = ("alerts",)
    ALERTS_FIELD_NUMBER: _ClassVar[int]
    alerts: _containers.RepeatedCompositeFieldContainer[DriftAlert]
    def __init__(self, alerts: _Optional[_Iterable[_Union[DriftAlert, _Mapping]]] = ...) -> None: ...

class AcceptBaselineRequest(_message.Message):
    __slots__ = ("source",)
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    source: str
    def __init__(self, source: _Optional[str] = ...) -> None: ...

class AcceptBaselineResponse(_message.Message):
    __slots__ = ("rows", "replica")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    rows: int
    replica: str
    def __init__(self, rows: _Optional[int] = ..., replica: _Optional[str] = ...) -> None: ...

class ForgetSourceRequest(_message.Message):
    __slots__ = ("source",)
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    source: str
    def __init__(self, source: _Optional[str] = ...) -> None: ...

class ForgetSourceResponse(_message.Message):
    __slots__ = ("replica",)
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    replica: str
    def __init__(self, replica: _Optional[str] = ...) -> None: ...

class StoreInfo(_message.Message):
    __slots__ = ("store_id", "model_id", "training_rows", "calibration_rows", "features", "classes", "has_head", "device", "replica", "feature_names", "revision", "ignored_features")
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    TRAINING_ROWS_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_ROWS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    HAS_HEAD_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    FEATURE_NAMES_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    IGNORED_FEATURES_FIELD_NUMBER: _ClassVar[int]
    store_id: str
    model_id: str
    training_rows: int
    calibration_rows: int
    features: int
    classes: Labels
    has_head: bool
    device: str
    replica: str
    feature_names: _containers.RepeatedScalarFieldContainer[str]
    revision: int
    ignored_features: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, store_id: _Optional[str] = ..., model_id: _Optional[str] = ..., training_rows: _Optional[int] = ..., calibration_rows: _Optional[int] = ..., features: _Optional[int] = ..., classes: _Optional[_Union[Labels, _Mapping]] = ..., has_head: _Optional[bool] = ..., device: _Optional[str] = ..., replica: _Optional[str] = ..., feature_names: _Optional[_Iterable[str]] = ..., revision: _Optional[int] = ..., ignored_features: _Optional[_Iterable[str]] = ...) -> None: ...

class GetStoreRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStoreResponse(_message.Message):
    __slots__ = ("store",)
    STORE_FIELD_NUMBER: _ClassVar[int]
    store: StoreInfo
    def __init__(self, store: _Optional[_Union[StoreInfo, _Mapping]] = ...) -> None: ...

class ReloadStoreRequest(_message.Message):
    __slots__ = ("force",)
    FORCE_FIELD_NUMBER: _ClassVar[int]
    force: bool
    def __init__(self, force: _Optional[bool] = ...) -> None: ...

class ReloadStoreResponse(_message.Message):
    __slots__ = ("store",)
    STORE_FIELD_NUMBER: _ClassVar[int]
    store: StoreInfo
    def __init__(self, store: _Optional[_Union[StoreInfo, _Mapping]] = ...) -> None: ...

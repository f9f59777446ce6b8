"""The fitted model and its settings. The training rows are in the corpus, not here."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from relgraph.common.inputs.tables import Features, FeatureTable
from relgraph.core.classes import Classes
from relgraph.core.errors import InputError
from relgraph.core.graph.kernel import DEFAULT_PENALTY, Kernel, validate_penalty
from relgraph.core.model.features import impute_missing_values
from relgraph.core.model.noise import NoiseModel
from relgraph.core.model.projection import Projection
from relgraph.core.model.table_encoder import ColumnType, TableEncoder
from relgraph.core.model.trees import TreeHead
from relgraph.core.rows import Rows
from relgraph.core.scores.ood_examples import OodExampleModel
from relgraph.core.scores.outlier import OutlierModel


@dataclass(frozen=True)
class Settings:
    """The user's options. They affect only `cut_score`, `relation_outlier` and the conflicts."""

    kernel: Kernel = field(default_factory=Kernel)
    outlier_temperature: float = 1.0
    penalty: float = DEFAULT_PENALTY
    """The cut score above which a row joins the noisy set."""
    reference_size: int | None = None
    """The size of the reference set of `relation_outlier`. By default 1% of the training rows, and at least 4,000."""
    keep_flagged: bool = False
    """Whether the reference set may include rows with `is_label_error`."""
    exact: bool = False
    """Whether the max-cut computes every edge, however many rows there are."""

    def __post_init__(self) -> None:
        validate_penalty(self.penalty)
        if self.reference_size is not None and self.reference_size < 1:
            raise InputError(f"the reference size must be at least 1, not {self.reference_size}")

    @cached_property
    def outlier_kernel(self) -> Kernel:
        return replace(self.kernel, temperature=self.outlier_temperature)


@dataclass(frozen=True)
class Head:
    """A linear softmax layer, which computes probabilities for rows that have only features."""

    weight: np.ndarray
    """(C, d) float32."""
    bias: np.ndarray
    """(C,) float32."""
    is_fitted: bool = False
    """True if relgraph fitted it on the training rows, and so can refit it when a class is added."""

    @np.errstate(invalid="ignore", over="ignore")  # Non-finite rows are rejected by validation afterwards.
    def predict_probs(self, features: np.ndarray) -> np.ndarray:
        """Return (n, C) probabilities for (n, d) features."""
        probs = features @ self.weight.T
        probs += self.bias
        probs -= probs.max(1, keepdims=True)
        np.exp(probs, out=probs)
        probs /= probs.sum(1, keepdims=True)
        return probs


@dataclass(frozen=True)
class Model:
    settings: Settings
    projection: Projection
    outlier_model: OutlierModel
    noise_model: NoiseModel
    """As fitted on the training rows. New rows are scored with the one in `ScoreCalibration`."""
    classes: Classes
    feature_names: Sequence[str] = ()
    """The column headers, if each feature had its own column in a table."""
    head: Head | TreeHead | None = None
    """If present, it computes the probabilities of every row, as it did for the calibration rows."""
    imputation_values: np.ndarray | None = None
    """(d,) the replacement for a missing value, or NaN for a column that must not have missing values."""
    model_id: str | None = None
    """The user's name for the classifier."""
    ood_example_model: OodExampleModel | None = None
    encoder: TableEncoder | None = None
    """None if the features are an embedding."""

    @property
    def feature_count(self) -> int:
        """The width of the encoded features."""
        return len(self.projection.origin)

    @property
    def column_count(self) -> int:
        """The width of the user's features."""
        return len(self.encoder.columns) if self.encoder else self.feature_count

    @cached_property
    def ignored_names(self) -> Sequence[str]:
        """The columns that new rows may omit."""
        return self.encoder.get_names(ColumnType.IGNORED) if self.encoder and self.feature_names else ()

    def encode_features(self, features: Features) -> np.ndarray:
        """Convert the user's features to those of the corpus. Raises `BadRequest` for a cell of another type."""
        if self.encoder:
            return self.encoder.encode_features(features)
        return features.to_matrix(self.feature_names) if isinstance(features, FeatureTable) else features

    def encode_rows(self, features: np.ndarray, probs: np.ndarray | None, labels: np.ndarray) -> Rows:
        """Prepare encoded features for scoring: impute missing values, and apply the head if there is one."""
        features = np.ascontiguousarray(impute_missing_values(features, self.imputation_values))
        return Rows(features, self.head.predict_probs(features) if self.head else np.ascontiguousarray(probs), labels)

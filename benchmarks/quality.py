"""Label errors, OOD rows and near-duplicates detected by relgraph and by peer methods, on the datasets of tasks.py.

python benchmarks/quality.py DIRECTORY [SET ...]
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from cleanlab import Datalab
from cleanlab.filter import find_label_issues
from cleanlab.outlier import OutOfDistribution
from cleanlab.rank import get_label_quality_scores
from harness import print_table
from scipy.special import logsumexp
from sklearn.covariance import LedoitWolf
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from relgraph.client import Scores
from relgraph.core.scores.duplicate import NO_DUPLICATE
from relgraph.indexer.audit import Audit, audit
from relgraph.indexer.dataset import Dataset
from relgraph.indexer.files import read
from relgraph.indexer.index import index
from relgraph.service import Scorer

ALPHA = 0.05
NEIGHBOR_COUNT = 10
CUT_SCORE_THRESHOLD = 0.05

type ModelOutputs = Mapping[str, np.ndarray]
"""The features and logits of a .npz file."""


class LabelErrorPredictions(NamedTuple):
    scores: np.ndarray
    """(n,) higher for a label that is more likely to be wrong."""
    is_flagged: np.ndarray


class TableRows(NamedTuple):
    """One dataset's row in each of the three tables."""

    label_errors: list[str]
    ood: list[str]
    duplicates: list[str] | None


def run_label_error_peers(
    data: Dataset, neighbor_probs: np.ndarray, cut_scores: np.ndarray
) -> dict[str, LabelErrorPredictions]:
    predictions = {"relation graph": LabelErrorPredictions(cut_scores, cut_scores > CUT_SCORE_THRESHOLD)}
    for name, probs in (("cleanlab", data.probs), ("cleanlab on neighbors", neighbor_probs)):
        is_flagged = find_label_issues(data.labels, probs, n_jobs=1)
        for method in ("self_confidence", "normalized_margin"):
            quality_scores = get_label_quality_scores(data.labels, probs, method=method)
            predictions[f"{name}, {method}"] = LabelErrorPredictions(-quality_scores, is_flagged)
    return predictions


def fit_ood_peers(train: Dataset) -> Iterator[tuple[str, Callable[[Dataset], np.ndarray]]]:
    """Yield named scoring functions, which are higher for OOD rows."""
    cleanlab_detector = OutOfDistribution()
    cleanlab_detector.fit(features=train.features, verbose=False)
    yield "cleanlab", lambda data: -cleanlab_detector.score(features=data.features)
    yield "top probability", lambda data: -data.probs.max(1)

    class_means = np.stack([train.features[train.labels == label].mean(0) for label in range(train.classes.count)])
    within_class = LedoitWolf(assume_centered=True).fit(train.features - class_means[train.labels])
    background = LedoitWolf().fit(train.features)

    def compute_mahalanobis(data: Dataset) -> np.ndarray:
        return np.min([within_class.mahalanobis(data.features - mean) for mean in class_means], axis=0)

    yield "Mahalanobis", compute_mahalanobis
    yield "relative Mahalanobis", lambda data: compute_mahalanobis(data) - background.mahalanobis(data.features)


def fit_vim(train: ModelOutputs) -> Callable[[ModelOutputs], np.ndarray]:
    """ViM (Wang et al. 2022), with half of the dimensions as its principal subspace."""
    features = train["features"].astype(np.float64)
    coefficients = np.linalg.lstsq(np.c_[features, np.ones(len(features))], train["logits"])[0]
    origin = -np.linalg.pinv(coefficients[:-1].T) @ coefficients[-1]
    eigenvectors = np.linalg.eigh((features - origin).T @ (features - origin)).eigenvectors
    residual_axes = eigenvectors[:, : -(features.shape[1] // 2)]

    def compute_residual_norms(query_features: np.ndarray) -> np.ndarray:
        return np.linalg.norm((query_features - origin) @ residual_axes, axis=1)

    scale = train["logits"].max(1).mean() / compute_residual_norms(features).mean()
    return lambda outputs: scale * compute_residual_norms(outputs["features"]) - logsumexp(outputs["logits"], 1)


def fit_nnguide(train: ModelOutputs) -> Callable[[ModelOutputs], np.ndarray]:
    """NNGuide (Park et al. 2023)."""
    feature_bank = normalize(train["features"]) * logsumexp(train["logits"], 1, keepdims=True)

    def score_outputs(outputs: ModelOutputs) -> np.ndarray:
        similarities = normalize(outputs["features"]) @ feature_bank.T
        guidance = np.partition(similarities, -NEIGHBOR_COUNT)[:, -NEIGHBOR_COUNT:].mean(1)
        return -guidance * logsumexp(outputs["logits"], 1)

    return score_outputs


def compute_auroc(in_distribution_scores: np.ndarray, ood_scores: np.ndarray) -> float:
    is_ood = np.repeat([False, True], [len(in_distribution_scores), len(ood_scores)])
    return roc_auc_score(is_ood, np.concatenate([in_distribution_scores, ood_scores]))


def format_comparison(value: float, best_peer_value: float) -> str:
    """Return "relgraph / best peer", with the higher value in bold."""
    if value >= best_peer_value:
        return f"**{value:.3f}** / {best_peer_value:.3f}"
    return f"{value:.3f} / **{best_peer_value:.3f}**"


def compare_label_errors(
    is_wrong: np.ndarray, predictions: LabelErrorPredictions, peers: dict[str, LabelErrorPredictions]
) -> list[str]:
    """Return the cells for average precision and F1, or the flagged fractions if no label is wrong."""
    if not is_wrong.any():
        min_peer_fraction = min(peer.is_flagged.mean() for peer in peers.values())
        return ["", f"flags {predictions.is_flagged.mean():.1%} / {min_peer_fraction:.1%}"]
    best_precision = max(average_precision_score(is_wrong, peer.scores) for peer in peers.values())
    best_f1 = max(f1_score(is_wrong, peer.is_flagged) for peer in peers.values())
    return [
        format_comparison(average_precision_score(is_wrong, predictions.scores), best_precision),
        format_comparison(f1_score(is_wrong, predictions.is_flagged), best_f1),
    ]


def evaluate_label_errors(
    audit_result: Audit, stream: Dataset, stream_scores: Scores, ground_truth: Mapping[str, np.ndarray]
) -> list[str]:
    train, columns = audit_result.data, audit_result.scores
    knn = KNeighborsClassifier(NEIGHBOR_COUNT, metric="cosine").fit(train.features, train.labels)
    is_wrong = train.labels != ground_truth["train"]
    training_cells = compare_label_errors(
        is_wrong,
        LabelErrorPredictions(columns["label_score"], columns["is_label_error"]),
        run_label_error_peers(train, knn.predict_proba(None), columns["cut_score"]),
    )
    stream_cells = compare_label_errors(
        stream.labels != ground_truth["stream"],
        LabelErrorPredictions(stream_scores.label_score, stream_scores.is_label_error),
        run_label_error_peers(stream, knn.predict_proba(stream.features), stream_scores.cut_score),
    )
    estimated_rate = audit_result.to_summary()["estimated_noise_rate"]
    return [f"{is_wrong.mean():.1%}", f"{estimated_rate:.1%}", *training_cells, *stream_cells]


def evaluate_ood(directory: Path, datasets: dict[str, Dataset], stream_scores: Scores, ood_scores: Scores) -> list[str]:
    peer_aurocs = {
        name: compute_auroc(score(datasets["stream"]), score(datasets["ood"]))
        for name, score in fit_ood_peers(datasets["train"])
    }
    outputs = {split: dict(np.load(directory / f"{split}.npz")) for split in ("train", "stream", "ood")}
    for name, fit_peer in (("ViM", fit_vim), ("NNGuide", fit_nnguide)):
        score = fit_peer(outputs["train"])
        peer_aurocs[name] = compute_auroc(score(outputs["stream"]), score(outputs["ood"]))
    peer_aurocs["relation graph"] = compute_auroc(stream_scores.relation_outlier, ood_scores.relation_outlier)

    best_peer = max(peer_aurocs, key=peer_aurocs.__getitem__)
    auroc = compute_auroc(stream_scores.outlier_score, ood_scores.outlier_score)
    false_positive_rate = (stream_scores.outlier_p <= ALPHA).mean()
    return [
        format_comparison(auroc, peer_aurocs[best_peer]),
        best_peer,
        f"{peer_aurocs['cleanlab']:.3f}",
        f"{false_positive_rate:.1%}",
    ]


def evaluate_duplicates(audit_result: Audit, original_indices: np.ndarray) -> list[str]:
    """Compare the F1 of detecting which rows have a near-duplicate, since Datalab flags every row of a group."""
    has_duplicate = np.bincount(original_indices)[original_indices] > 1
    first_duplicates = audit_result.get_first_duplicates()
    is_flagged = first_duplicates != NO_DUPLICATE
    is_flagged[first_duplicates[is_flagged]] = True
    datalab = Datalab({"label": audit_result.data.labels}, label_name="label", verbosity=0)
    datalab.find_issues(features=audit_result.data.features, issue_types={"near_duplicate": {}})
    datalab_f1 = f1_score(has_duplicate, datalab.get_issues("near_duplicate")["is_near_duplicate_issue"])
    return [f"{has_duplicate.sum():,}", format_comparison(f1_score(has_duplicate, is_flagged), datalab_f1)]


def evaluate_dataset(directory: Path) -> TableRows:
    train = read(directory / "train.npz")
    datasets = {"train": train}
    for split in ("calibration", "stream", "ood"):
        datasets[split] = read(directory / f"{split}.npz", classes=train.classes)
    ground_truth = np.load(directory / "truth.npz")

    stream, ood = datasets["stream"], datasets["ood"]
    with TemporaryDirectory() as store_directory:
        index(train, store_directory, datasets["calibration"], device="cpu")
        with Scorer(store_directory, device="cpu") as scorer:
            stream_scores = scorer.score(stream.features, stream.probs, stream.labels)
            ood_scores = scorer.score(ood.features, ood.probs, ood.labels)
    audit_result = audit(train, device="cpu")

    original_indices = ground_truth["originals"]
    has_duplicates = len(set(original_indices)) < len(train)
    return TableRows(
        label_errors=[directory.name, *evaluate_label_errors(audit_result, stream, stream_scores, ground_truth)],
        ood=[directory.name, *evaluate_ood(directory, datasets, stream_scores, ood_scores)],
        duplicates=[directory.name, *evaluate_duplicates(audit_result, original_indices)] if has_duplicates else None,
    )


def main() -> None:
    root_directory = Path(sys.argv[1])
    names = sys.argv[2:] or sorted(path.parent.name for path in root_directory.glob("*/ood.npz"))
    results = [evaluate_dataset(root_directory / name) for name in names]
    print_table(
        ["set", "wrong", "estimated", "training AP", "training F1", "new rows AP", "new rows F1"],
        [result.label_errors for result in results],
    )
    print_table(
        ["set", "AUROC", "best peer", "cleanlab", f"clean rows rejected at {ALPHA:.0%}"],
        [result.ood for result in results],
    )
    print_table(
        ["set", "rows with a near-duplicate", "F1"], [result.duplicates for result in results if result.duplicates]
    )


if __name__ == "__main__":
    main()

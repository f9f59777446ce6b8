"""A synthetic dataset from several sources with the same four classes, and functions that inject errors into it."""

from dataclasses import replace

import numpy as np

from relgraph.core.classes import Classes
from relgraph.indexer.dataset import Dataset

VENDOR_CLASS_NAMES = ("ant", "bee", "cat", "dog")
ANT, BEE, CAT, DOG = range(4)
VENDOR_FEATURE_COUNT = 12


def create_vendor_dataset(source_sizes=(400, 300, 200, 80), seed=0) -> Dataset:
    """Return correctly labelled rows from sources named a, b, c, ...

    Each class is a Gaussian, centred on its own axis, that overlaps slightly with the others.
    """
    rng = np.random.default_rng(seed)
    row_count = sum(source_sizes)
    labels = rng.integers(len(VENDOR_CLASS_NAMES), size=row_count)
    class_centres = 4 * np.eye(VENDOR_FEATURE_COUNT)
    features = rng.normal(size=(row_count, VENDOR_FEATURE_COUNT)) + class_centres[labels]
    source_names = list("abcdefgh"[: len(source_sizes)])
    sources = rng.permutation(np.repeat(source_names, source_sizes)).astype(object)
    ids = np.array([f"row{row_index}" for row_index in range(row_count)], object)
    classes = Classes(len(VENDOR_CLASS_NAMES), VENDOR_CLASS_NAMES)
    return Dataset(features.astype(np.float32), None, labels, classes, ids, sources)


def relabel_rows(data: Dataset, row_mask: np.ndarray, new_labels) -> Dataset:
    return replace(data, labels=np.where(row_mask, new_labels, data.labels))


def relabel_ants_as_bees(data: Dataset, sources="a", fraction=0.8) -> tuple[Dataset, np.ndarray]:
    """Mislabel `fraction` of the ants in `sources`. Return the new dataset, and (n,) the mask of the changed rows."""
    is_sampled = np.random.default_rng(1).random(len(data)) < fraction
    is_mislabelled = np.isin(data.sources, list(sources)) & (data.labels == ANT) & is_sampled
    return relabel_rows(data, is_mislabelled, BEE), is_mislabelled


def add_outlier_cluster(data: Dataset, source="b", row_count=80) -> tuple[Dataset, np.ndarray]:
    """Move the first rows of `source` to a distant, tight cluster of cats. Return the new dataset and (n,) its mask."""
    cluster_indices = np.flatnonzero(data.sources == source)[:row_count]
    is_in_cluster = np.isin(np.arange(len(data)), cluster_indices)
    cluster_centre = 9 * np.eye(VENDOR_FEATURE_COUNT)[-1]
    cluster_features = 0.3 * np.random.default_rng(2).normal(size=data.features.shape) + cluster_centre
    features = np.where(is_in_cluster[:, None], cluster_features, data.features).astype(np.float32)
    return relabel_rows(replace(data, features=features), is_in_cluster, CAT), is_in_cluster

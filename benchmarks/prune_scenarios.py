"""Public and synthetic datasets that are split into sources, and scenarios that inject known label errors into them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import corpora
import numpy as np
from scipy import ndimage
from sklearn.datasets import load_breast_cancer, make_classification, make_moons

from relgraph.core.classes import Classes
from relgraph.indexer.dataset import Dataset

SOURCE_FRACTIONS = (0.4, 0.08, 0.27, 0.15, 0.1)
SOURCE_COUNT = len(SOURCE_FRACTIONS)
ALL_SOURCES = list(range(SOURCE_COUNT))

_load_fashion_mnist = cache(corpora.load_fashion_mnist)


@dataclass(frozen=True)
class MultiSourceData:
    features: np.ndarray
    true_labels: np.ndarray
    labels: np.ndarray
    sources: np.ndarray
    """(n,) source indices."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: np.ndarray) -> Self:
        return type(self)(self.features[index], self.true_labels[index], self.labels[index], self.sources[index])

    @property
    def class_count(self) -> int:
        return int(self.true_labels.max()) + 1

    @property
    def is_mislabelled(self) -> np.ndarray:
        return self.labels != self.true_labels

    def relabel_rows(self, row_mask: np.ndarray, new_labels: np.ndarray | int) -> Self:
        return replace(self, labels=np.where(row_mask, new_labels, self.labels))

    def select_sources(self, sources: list[int]) -> Self:
        return self[np.isin(self.sources, sources)]

    def to_dataset(self) -> Dataset:
        ids = np.arange(len(self)).astype(str).astype(object)
        source_names = self.sources.astype(str).astype(object)
        return Dataset(self.features, None, self.labels, Classes(self.class_count), ids, source_names)


def assign_sources(features: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> MultiSourceData:
    sources = rng.choice(SOURCE_COUNT, len(labels), p=SOURCE_FRACTIONS)
    return MultiSourceData(features.astype(np.float32), labels, labels, sources)


def create_digits(rng: np.random.Generator) -> MultiSourceData:
    return assign_sources(*corpora.load_digits(), rng)


def create_fashion(rng: np.random.Generator) -> MultiSourceData:
    """Pixels at half resolution. Source 0 is unchanged, and the others are low-contrast, blurred, noisy and shifted."""
    pixels, labels = _load_fashion_mnist()
    indices = rng.permutation(len(labels))[:8000]
    data = assign_sources(pixels[indices].reshape(-1, 28, 28), labels[indices], rng)
    corruptions = (
        lambda images: 0.15 + 0.6 * images,
        lambda images: ndimage.gaussian_filter(images, (0, 1.2, 1.2)),
        lambda images: images + rng.normal(0, 0.25, images.shape),
        lambda images: np.roll(images, (1, 1), (1, 2)),
    )
    for source, corrupt_images in enumerate(corruptions, start=1):
        is_in_source = data.sources == source
        data.features[is_in_source] = corrupt_images(data.features[is_in_source])
    downsampled = data.features.reshape(-1, 14, 2, 14, 2).mean((2, 4))
    return replace(data, features=downsampled.reshape(-1, 14 * 14))


def create_table(rng: np.random.Generator) -> MultiSourceData:
    """Five classes in 8 informative and 22 noise columns, with scales from 0.001 to 10,000 and an offset per source."""
    feature_count = 30
    features, labels = make_classification(
        n_samples=5000,
        n_features=feature_count,
        n_informative=8,
        n_redundant=0,
        n_classes=5,
        class_sep=2,
        flip_y=0,
        random_state=rng.integers(1000),
    )
    data = assign_sources(features, labels, rng)
    offsets = rng.normal(0, 0.3, (SOURCE_COUNT, feature_count))[data.sources]
    scales = 10 ** rng.uniform(-3, 4, feature_count)
    return replace(data, features=((data.features + offsets) * scales).astype(np.float32))


def create_tumors(rng: np.random.Generator) -> MultiSourceData:
    """569 rows of raw measurements in two classes (Wolberg, Street and Mangasarian 1995)."""
    return assign_sources(*load_breast_cancer(return_X_y=True), rng)


def create_moons(rng: np.random.Generator) -> MultiSourceData:
    return assign_sources(*make_moons(3000, noise=0.25, random_state=rng.integers(1000)), rng)


def relabel_class(
    data: MultiSourceData, sources: list[int], fraction: float, rng: np.random.Generator
) -> MultiSourceData:
    """In `sources`, give `fraction` of one random class the label of another."""
    true_label, wrong_label = rng.choice(data.class_count, 2, replace=False)
    is_sampled = rng.random(len(data)) < fraction
    return data.relabel_rows(
        np.isin(data.sources, sources) & (data.true_labels == true_label) & is_sampled, wrong_label
    )


def relabel_two_classes(data: MultiSourceData, rng: np.random.Generator) -> MultiSourceData:
    """Inject independent errors into sources 0 and 3."""
    data = relabel_class(data, [0], 0.8, rng)
    return relabel_class(data, [3], 0.8, rng)


def relabel_class_region(data: MultiSourceData, rng: np.random.Generator) -> MultiSourceData:
    """In source 0, mislabel the top 40% of one class along its first principal component."""
    true_label, wrong_label = rng.choice(data.class_count, 2, replace=False)
    is_in_class = (data.sources == 0) & (data.true_labels == true_label)
    standardized = (data.features - data.features[is_in_class].mean(0)) / (data.features.std(0) + 1e-9)
    first_component = np.linalg.svd(standardized[is_in_class], full_matrices=False).Vh[0]
    coordinates = standardized @ first_component
    return data.relabel_rows(is_in_class & (coordinates > np.quantile(coordinates[is_in_class], 0.6)), wrong_label)


def swap_two_classes(data: MultiSourceData, rng: np.random.Generator) -> MultiSourceData:
    label_pair = rng.choice(data.class_count, 2, replace=False)
    is_swapped = (data.sources == 0) & np.isin(data.true_labels, label_pair)
    return data.relabel_rows(is_swapped, label_pair.sum() - data.true_labels)


def add_label_noise(
    data: MultiSourceData, sources: list[int], noise_rate: float, rng: np.random.Generator
) -> MultiSourceData:
    is_noisy = np.isin(data.sources, sources) & (rng.random(len(data)) < noise_rate)
    wrong_labels = (data.true_labels + rng.integers(1, data.class_count, len(data))) % data.class_count
    return data.relabel_rows(is_noisy, wrong_labels)


def drop_classes(data: MultiSourceData, rng: np.random.Generator) -> MultiSourceData:
    """Remove a random third of the classes from each of three sources."""
    for source in (1, 2, 4):
        dropped_labels = rng.choice(data.class_count, max(1, data.class_count // 3), replace=False)
        data = data[(data.sources != source) | ~np.isin(data.true_labels, dropped_labels)]
    return data


def sample_skewed_classes(data: MultiSourceData, rng: np.random.Generator) -> MultiSourceData:
    """Subsample each class of each source at a log-uniform rate from 0.1 to 1."""
    draws = rng.random(len(data))
    keep_rates = 10 ** rng.uniform(-1, 0, (SOURCE_COUNT, data.class_count))
    return data[draws < keep_rates[data.sources, data.true_labels]]


type Scenario = Callable[[MultiSourceData, np.random.Generator], MultiSourceData]

DATASET_FACTORIES: dict[str, Callable[[np.random.Generator], MultiSourceData]] = {
    "digits": create_digits,
    "fashion": create_fashion,
    "table": create_table,
    "tumours": create_tumors,
    "moons": create_moons,
}
CONTROL_SCENARIOS: dict[str, Scenario] = {
    "no errors": lambda data, rng: data,
    "three sources lack classes": drop_classes,
    "class mixes differ tenfold": sample_skewed_classes,
    "10% noise in every source": lambda data, rng: add_label_noise(data, ALL_SOURCES, 0.1, rng),
    "only two sources, in conflict": lambda data, rng: relabel_class(data.select_sources([0, 2]), [0], 0.8, rng),
}
"""Pruning should remove nothing in these."""
ERROR_SCENARIOS: dict[str, Scenario] = {
    "two sources mislabel 80% of a class": relabel_two_classes,
    "the same, in 10% noise": lambda data, rng: add_label_noise(relabel_two_classes(data, rng), ALL_SOURCES, 0.1, rng),
    "the same, and three lack classes": lambda data, rng: relabel_two_classes(drop_classes(data, rng), rng),
    "two of five share an error": lambda data, rng: relabel_class(data, [0, 2], 1, rng),
    "one of three has an error": lambda data, rng: relabel_class(data.select_sources([0, 1, 2]), [0], 0.8, rng),
    "the smallest source has an error": lambda data, rng: relabel_class(data, [1], 0.8, rng),
    "one region of a class is wrong": relabel_class_region,
    "two classes are swapped": swap_two_classes,
    "one source has 30% noise": lambda data, rng: add_label_noise(data, [2], 0.3, rng),
}

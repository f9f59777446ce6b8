"""A synthetic classifier whose outputs are realistic: similar classes, ambiguous rows, label noise and smoothing."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.core.scoring import score_rows
from relgraph.indexer.files import dataset

CLASS_NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]


@dataclass(frozen=True)
class SyntheticClassifier:
    """Generates features from one Gaussian for each class, with a linear model's probabilities and noisy labels."""

    class_count: int = 6
    family_size: int = 4
    """The number of consecutive classes that form a family of similar classes."""
    feature_count: int = 24
    noise_std: float = 0.2
    """The standard deviation of each feature. Class centres are about 1 apart, so more makes the task harder."""
    logit_scale: float = 0.7
    """1 gives the Bayes-optimal probabilities of unambiguous rows, and less gives flatter ones."""
    smoothing: float = 0.02
    """The weight of the uniform distribution in the probabilities."""
    ambiguous_fraction: float = 0.1
    """The fraction of rows that are interpolated towards another class of their family."""
    label_noise_rate: float = 0.1
    """The fraction of labels that are wrong."""
    class_separation: float = 1
    """The distance of a class centre from the centre of its family."""
    seed: int = 0

    @cached_property
    def class_centres(self):
        """(class_count, feature_count) float32."""
        rng = np.random.default_rng(self.seed)
        class_offsets, family_centres = rng.standard_normal((2, self.class_count, self.feature_count), np.float32)
        family_indices = np.arange(self.class_count) // self.family_size
        return (self.class_separation * class_offsets + family_centres[family_indices]) / self.feature_count**0.5

    def sample_with_true_labels(self, row_count, seed=0, from_classes=None):
        """Return `Rows` with noisy labels, and (n,) their true labels.

        The true labels are drawn uniformly from `from_classes`, in which a repeated class is more frequent.
        """
        rng = np.random.default_rng([seed, 1])
        true_labels = rng.choice(self.class_count if from_classes is None else from_classes, row_count)
        family_starts = true_labels // self.family_size * self.family_size
        sibling_labels = (family_starts + rng.integers(self.family_size, size=row_count)) % self.class_count
        ambiguity_draws, interpolation_draws, label_noise_draws = rng.random((3, row_count), np.float32)

        is_ambiguous = ambiguity_draws < self.ambiguous_fraction
        sibling_weights = (is_ambiguous * interpolation_draws / 2)[:, None]
        centres = self.class_centres
        features = self.noise_std * rng.standard_normal((row_count, self.feature_count), np.float32)
        features += (1 - sibling_weights) * centres[true_labels] + sibling_weights * centres[sibling_labels]

        wrong_labels = (true_labels + rng.integers(1, self.class_count, row_count)) % self.class_count
        labels = np.where(label_noise_draws < self.label_noise_rate, wrong_labels, true_labels)
        return Rows(features, self.predict_probs(features), labels), true_labels

    def sample_rows(self, row_count, seed=0, from_classes=None):
        rows, _ = self.sample_with_true_labels(row_count, seed, from_classes)
        return rows

    def sample_ood_rows(self, row_count, seed=0):
        """Return unlabelled out-of-distribution rows, drawn around class centres that this classifier does not have."""
        other_classifier = replace(self, seed=self.seed + 1000)
        features = other_classifier.sample_rows(row_count, seed).features
        return Rows(features, self.predict_probs(features), np.full(row_count, -1))

    def predict_probs(self, features):
        logits = features @ self.class_centres.T - np.square(self.class_centres).sum(1) / 2
        probs = softmax(logits * (self.logit_scale / self.noise_std**2), 1)
        return probs * (1 - self.smoothing) + self.smoothing / self.class_count


def to_arrays(rows):
    """Return the features, probs and labels by name, as keyword arguments for `score` or `dataset`."""
    return dict(vars(rows))


def as_dataset(rows, **overrides):
    return dataset(**to_arrays(rows) | overrides)


def save_rows(path, rows, **overrides):
    """Write a .npz file, and return its path."""
    np.savez(path, **to_arrays(rows) | overrides)
    return path


def add_jitter(rows, seed=0):
    """Return a near-duplicate of each row, like the next frame of a video."""
    noise = np.random.default_rng(seed).standard_normal(rows.features.shape, np.float32)
    return replace(rows, features=rows.features + 0.01 * rows.features.std(0) * noise)


def expand_to_clips(rows, max_length=20, seed=0):
    """Replace each row with 2 to `max_length` consecutive near-duplicates, like the frames of a video clip."""
    clip_lengths = np.random.default_rng(seed).integers(2, max_length + 1, len(rows))
    row_indices = np.repeat(np.arange(len(rows)), clip_lengths)
    return add_jitter(rows[row_indices], seed)


def sort_by_label(rows):
    return rows[rows.labels.argsort(kind="stable")]


def shuffle_rows(*row_sets):
    """Concatenate the sets of rows, and shuffle them with a fixed seed."""
    rows = concatenate_rows(row_sets)
    return rows[np.random.default_rng(0).permutation(len(rows))]


def remove_labels(rows):
    return replace(rows, labels=np.full(len(rows), -1))


def score_with_store(store, rows, conflict_count=0, alpha=0):
    """Score rows against a loaded store, without an engine."""
    return score_rows(store.model, store.corpus, store.calibration.scores, rows, conflict_count, alpha)

"""The demo's data: a small network's features and logits for scikit-learn's digits (Alpaydin and Kaynak 1998)."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

CLASS_NAMES = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
TRAINING_ROW_COUNT = 900
CALIBRATION_ROW_COUNT = 450
TRAFFIC_ROW_COUNT = 3000
LABEL_NOISE_RATE = 0.08
MAX_PIXEL_VALUE = 16
EPOCH_COUNT = 30
BATCH_SIZE = 64

CHANGE_ROW = 600
"""The row of the traffic at which two of the sources degrade."""
SWAPPED_CLASSES = (3, 8)
CORRUPTED_IMAGE_FRACTION = 0.3
INVERTED_PIXEL_FRACTION = 0.4


@dataclass(frozen=True)
class Split:
    """The n rows of one data file, with their ground truth."""

    arrays: dict[str, np.ndarray]
    """The file's arrays, by name."""
    is_mislabelled: np.ndarray
    """(n,) bool: the injected label errors."""
    is_corrupted: np.ndarray
    """(n,) bool: the images with inverted pixels, which simulate a faulty camera."""


def create_splits() -> dict[str, Split]:
    """Return the training rows, the calibration rows and the traffic of three sources, by file name."""
    rng = np.random.default_rng(0)
    pixels, true_labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / MAX_PIXEL_VALUE, dtype=torch.float32)
    noisy_labels = _inject_label_noise(true_labels, rng)
    split_points = [TRAINING_ROW_COUNT, TRAINING_ROW_COUNT + CALIBRATION_ROW_COUNT]
    training_indices, calibration_indices, test_indices = np.split(rng.permutation(len(images)), split_points)
    encoder, head = _train_network(images[training_indices], torch.tensor(noisy_labels[training_indices]))

    @torch.no_grad()
    def create_split(indices: np.ndarray, labels: np.ndarray | None, is_corrupted: np.ndarray | None = None) -> Split:
        if is_corrupted is None:
            is_corrupted = np.zeros(len(indices), bool)
        split_images = images[indices]
        is_inverted = rng.random(split_images.shape) < INVERTED_PIXEL_FRACTION * is_corrupted[:, None]
        features = encoder(torch.where(torch.tensor(is_inverted), 1 - split_images, split_images))
        arrays = {"features": features.numpy(), "logits": head(features).numpy(), "classes": CLASS_NAMES}
        if labels is None:
            return Split(arrays, np.zeros(len(indices), bool), is_corrupted)
        arrays["labels"] = CLASS_NAMES[labels]
        return Split(arrays, labels != true_labels[indices], is_corrupted)

    clean_indices, vendor_indices, camera_indices = rng.choice(test_indices, (3, TRAFFIC_ROW_COUNT))
    is_after_change = np.arange(TRAFFIC_ROW_COUNT) >= CHANGE_ROW
    is_swapped = is_after_change & np.isin(true_labels[vendor_indices], SWAPPED_CLASSES)
    swapped_labels = sum(SWAPPED_CLASSES) - true_labels[vendor_indices]
    vendor_labels = np.where(is_swapped, swapped_labels, noisy_labels[vendor_indices])
    splits = {
        "train": create_split(training_indices, noisy_labels[training_indices]),
        "calibration": create_split(calibration_indices, noisy_labels[calibration_indices]),
        "clean": create_split(clean_indices, noisy_labels[clean_indices]),
        "mislabelling": create_split(vendor_indices, vendor_labels),
    }
    is_corrupted = is_after_change & (rng.random(TRAFFIC_ROW_COUNT) < CORRUPTED_IMAGE_FRACTION)
    splits["drifting"] = create_split(camera_indices, None, is_corrupted)
    return splits


def _inject_label_noise(true_labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replace each label, with probability `LABEL_NOISE_RATE`, by a uniformly chosen other class."""
    class_count = len(CLASS_NAMES)
    is_flipped = rng.random(len(true_labels)) < LABEL_NOISE_RATE
    offsets = rng.integers(1, class_count, len(true_labels))
    return np.where(is_flipped, (true_labels + offsets) % class_count, true_labels)


def _train_network(images: torch.Tensor, labels: torch.Tensor) -> tuple[nn.Module, nn.Module]:
    """Return the encoder, which computes the features, and the linear head."""
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 48), nn.Tanh())
    head = nn.Linear(48, len(CLASS_NAMES))
    model = nn.Sequential(encoder, head)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(EPOCH_COUNT):
        for batch_indices in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch_indices]), labels[batch_indices])
            loss.backward()
            optimizer.step()
    return encoder, head

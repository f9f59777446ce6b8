"""Create the datasets of quality.py: inject label errors into public data, train a model, and save its outputs.

    python benchmarks/tasks.py DIRECTORY [TASK ...]

Each task becomes a subdirectory with the files train, calibration, stream, ood and truth.npz.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import corpora
import numpy as np
import torch
from torch import nn

SPLIT_FRACTIONS = {"train": 0.6, "calibration": 0.15, "stream": 0.25}
OOD_ROWS = 1000
BATCH_SIZE = 100
FRAME_NOISE_RATIO = 0.02
"""The standard deviation of the sensor noise in a near-duplicate frame, relative to that of the pixels."""


@dataclass(frozen=True)
class QualityTask:
    load_inputs: Callable[[], corpora.LabelledInputs]
    classes: Sequence[int]
    """The in-distribution classes, in ascending order."""
    ood_classes: Sequence[int]
    row_count: int
    noise_rate: float
    flips_to_nearest_class: bool = False
    """Whether a wrong label is that of the most similar class, instead of a uniformly random one."""
    encoder: Callable[[np.ndarray], np.ndarray] | None = None
    """A frozen encoder, on which a linear head is trained. Without one, a two-layer MLP is trained on the inputs."""
    epoch_count: int = 15
    last_class_fraction: float = 1
    """The last of `classes` is subsampled to this fraction."""
    max_frame_count: int = 1
    """Each training row occurs up to this many times, as near-duplicate frames with the same label."""
    has_raw_units: bool = False
    """Whether every feature gets a random scale and offset."""


_digits = partial(QualityTask, corpora.load_digits, epoch_count=40)
_fashion = partial(QualityTask, corpora.load_fashion_mnist)
_noun_topics = partial(QualityTask, corpora.load_noun_topics, encoder=corpora.embed_with_minilm)
_noun_hypernyms = partial(QualityTask, corpora.load_noun_hypernyms, encoder=corpora.embed_with_minilm)

DEVELOPMENT_TASKS = {
    "digits-uniform": _digits(range(8), (8, 9), 1440, 0.1),
    "digits-clean": _digits(range(2, 10), (0, 1), 1440, 0),
    "fashion-look-alike": _fashion((0, 1, 2, 3, 4, 5, 7), (8, 9), 16_000, 0.2, flips_to_nearest_class=True),
    "fashion-overfitted": _fashion(range(1, 9), (0, 9), 10_000, 0.1, epoch_count=80),
    "coat-or-pullover": _fashion((2, 4), (0, 3), 8000, 0.15),
    "sandal-or-sneaker": _fashion((5, 7), (8, 9), 10_000, 0.1),
    "fashion-uniform": _fashion((0, 2, 4, 5, 6, 7, 8, 9), (1, 3), 20_000, 0.35),
    "noun-topics": _noun_topics(range(0, 24, 2), (1, 3, 5), 10_000, 0.1),
}
"""The defaults were tuned on these."""

HELD_OUT_TASKS = {
    "binary": _fashion((0, 3), (1, 8), 10_000, 0.12),
    "small-many-classes": _noun_hypernyms(range(10, 70), range(70, 90), 3600, 0.1),
    "frozen-vision": _fashion(
        range(8), (8, 9), 8000, 0.15, flips_to_nearest_class=True, encoder=corpora.embed_with_dinov2
    ),
    "frozen-text": _noun_topics(range(1, 21, 2), (0, 2, 4), 8000, 0.15, flips_to_nearest_class=True),
    "heavy-uniform": _fashion((0, 1, 2, 3, 5, 7, 8), (4, 9), 16_000, 0.3),
    "clean": _fashion((1, 2, 8, 9), (3, 5), 10_000, 0),
}
"""These only evaluate the defaults."""

ROBUSTNESS_TASKS = {
    "near-copies": _fashion((0, 1, 3, 5, 7, 8), (2, 9), 8000, 0.15, max_frame_count=6),
    "raw-units": _fashion((0, 1, 2, 5, 7, 9), (4, 8), 10_000, 0.1, has_raw_units=True),
    "rare-class": _fashion((0, 1, 3, 6), (5, 8), 14_000, 0, last_class_fraction=0.05),
    "clean-overlapping": _fashion((0, 2, 4, 6), (1, 8), 12_000, 0),
}
"""Also held out. They have properties that are common in uncurated data."""


def select_rows(task: QualityTask, classes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the shuffled indices of the task's in-distribution rows, and those of its OOD rows."""
    indices = rng.permutation(np.flatnonzero(np.isin(classes, task.classes)))
    is_in_subsample = np.arange(len(indices)) % 100 < 100 * task.last_class_fraction
    indices = indices[(classes[indices] != task.classes[-1]) | is_in_subsample]
    ood_indices = rng.permutation(np.flatnonzero(np.isin(classes, task.ood_classes)))
    return indices[: task.row_count], ood_indices[:OOD_ROWS]


def inject_label_errors(
    task: QualityTask, inputs: np.ndarray, true_labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    class_count = len(task.classes)
    if task.flips_to_nearest_class:
        class_means = torch.from_numpy(np.stack([inputs[true_labels == label].mean(0) for label in range(class_count)]))
        nearest_classes = torch.cdist(class_means, class_means).fill_diagonal_(torch.inf).argmin(1).numpy()
        wrong_labels = nearest_classes[true_labels]
    else:
        wrong_labels = (true_labels + rng.integers(1, class_count, len(true_labels))) % class_count
    return np.where(rng.random(len(true_labels)) < task.noise_rate, wrong_labels, true_labels)


def train_model(task: QualityTask, inputs: torch.Tensor, labels: torch.Tensor) -> tuple[nn.Module, nn.Module]:
    """Return the backbone, which computes features, and the head, which maps them to logits."""
    input_dimension = inputs.shape[1]
    class_count = len(task.classes)
    if task.encoder:
        backbone: nn.Module = nn.Identity()
        head = nn.Sequential(nn.BatchNorm1d(input_dimension, affine=False), nn.Linear(input_dimension, class_count))
    else:
        backbone = nn.Sequential(nn.Linear(input_dimension, 256), nn.ReLU(), nn.Linear(256, 96), nn.ReLU())
        head = nn.Sequential(nn.Linear(96, class_count))
    model = nn.Sequential(backbone, head)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(task.epoch_count):
        for batch_indices in torch.randperm(len(inputs)).tensor_split(len(inputs) // BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch_indices]), labels[batch_indices]).backward()
            optimizer.step()
    return backbone.eval(), head.eval()


def create_dataset(task: QualityTask, output_directory: Path) -> None:
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    all_inputs, all_classes = task.load_inputs()
    indices, ood_indices = select_rows(task, all_classes, rng)
    inputs = all_inputs[np.concatenate([indices, ood_indices])]
    if task.encoder:
        inputs = task.encoder(inputs)
    true_labels = np.searchsorted(task.classes, all_classes[indices])
    labels = inject_label_errors(task, inputs[: len(indices)], true_labels, rng)

    split_ends = (np.cumsum(list(SPLIT_FRACTIONS.values())) * len(indices)).round().astype(int)
    splits = dict(zip([*SPLIT_FRACTIONS, "ood"], np.split(np.arange(len(inputs)), split_ends), strict=True))
    train_indices = splits["train"]
    backbone, head = train_model(task, torch.from_numpy(inputs[train_indices]), torch.from_numpy(labels[train_indices]))

    feature_count = backbone(torch.from_numpy(inputs[:2])).shape[1]
    scales = 10 ** (6 * torch.rand(feature_count) - 3) if task.has_raw_units else 1
    offsets = 20 * torch.randn(feature_count) if task.has_raw_units else 0
    has_frames = task.max_frame_count > 1
    if has_frames:
        frame_counts = rng.integers(1, task.max_frame_count + 1, len(train_indices))
        splits["train"] = rng.permutation(np.repeat(train_indices, frame_counts))

    output_directory.mkdir(parents=True, exist_ok=True)
    for split, row_indices in splits.items():
        split_inputs = torch.from_numpy(inputs[row_indices])
        if has_frames:
            split_inputs += FRAME_NOISE_RATIO * float(inputs.std()) * torch.randn(split_inputs.shape)
        with torch.no_grad():
            features = backbone(split_inputs)
            arrays = {"features": ((features + offsets) * scales).numpy(), "logits": head(features).numpy()}
        if split != "ood":
            arrays["labels"] = labels[row_indices]
        np.savez(output_directory / split, **arrays)
    np.savez(
        output_directory / "truth",
        train=true_labels[splits["train"]],
        stream=true_labels[splits["stream"]],
        originals=splits["train"],
    )


def main() -> None:
    tasks = DEVELOPMENT_TASKS | HELD_OUT_TASKS | ROBUSTNESS_TASKS
    for name in sys.argv[2:] or tasks:
        create_dataset(tasks[name], Path(sys.argv[1], name))
        print(name)


if __name__ == "__main__":
    main()

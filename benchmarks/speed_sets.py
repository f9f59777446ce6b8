"""The datasets of the speed benchmarks: synthetic, or a directory with train.npz, calibration.npz and stream.npz."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from harness import dense, synthetic

from relgraph.core.rows import Rows, parse_valid_rows
from relgraph.core.runtime.arrays import map_blocks
from relgraph.indexer.files import read

CALIBRATION_ROWS = 2000
STREAM_ROWS = 16_384
SPLITS = ("train", "calibration", "stream")


@dataclass(frozen=True)
class DatasetSpec:
    row_count: int
    class_count: int
    feature_count: int
    logit_margin: float
    """An unambiguous row's margin over another class of its family, at a `class_separation` of 1."""
    family_size: int = 4
    class_separation: float = 1

    @cached_property
    def classifier(self) -> synthetic.SyntheticClassifier:
        noise_std = self.feature_count**-0.5
        return synthetic.SyntheticClassifier(
            class_count=self.class_count,
            family_size=self.family_size,
            feature_count=self.feature_count,
            noise_std=noise_std,
            logit_scale=self.logit_margin * noise_std**2,
            smoothing=0.05,
            ambiguous_fraction=0.5,
            class_separation=self.class_separation,
        )


SMALL_SPECS = {
    "2 classes": DatasetSpec(30_000, 2, 128, logit_margin=3),
    "10 classes, small": DatasetSpec(2000, 10, 64, logit_margin=6),
    "10 classes, sharp": DatasetSpec(40_000, 10, 128, logit_margin=8),
    "10 classes, flat": DatasetSpec(40_000, 10, 128, logit_margin=1.5),
    "150 classes, sharp": DatasetSpec(20_000, 150, 384, logit_margin=7),
    "150 classes, flat": DatasetSpec(20_000, 150, 384, logit_margin=2.5),
    "1,000 classes": DatasetSpec(50_000, 1000, 256, logit_margin=7.5, family_size=8, class_separation=0.6),
}
ALL_SPECS = SMALL_SPECS | {
    "million": DatasetSpec(1_000_000, 1000, 256, logit_margin=7.5, family_size=8, class_separation=0.6),
    "million, 2 classes": DatasetSpec(1_000_000, 2, 128, logit_margin=3),
    "imagenet": DatasetSpec(1_281_167, 1000, 1024, logit_margin=7.5, family_size=8, class_separation=0.6),
    "two-class": DatasetSpec(400_000, 2, 768, logit_margin=3),
}


@dataclass(frozen=True)
class BenchmarkData:
    name: str
    train_path: Path
    calibration_path: Path
    stream_path: Path

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        return cls(directory.name, *(directory / f"{split}.npz" for split in SPLITS))

    @classmethod
    def from_spec(cls, name: str, spec: DatasetSpec, output_directory: Path) -> Self:
        row_counts = spec.row_count, CALIBRATION_ROWS, STREAM_ROWS
        for seed, (split, row_count) in enumerate(zip(SPLITS, row_counts, strict=True)):
            _write_split(spec.classifier, row_count, seed, output_directory / split)
        return cls(name, *(output_directory / split for split in SPLITS))

    @cached_property
    def train(self) -> Rows:
        return _read_rows(self.train_path)

    @cached_property
    def stream(self) -> Rows:
        return _read_rows(self.stream_path)

    @cached_property
    def nonzero_fraction(self) -> float:
        """The fraction of training pairs with a nonzero kernel value, estimated from a sample."""
        rows = self.train[:: max(1, len(self.train) // 500)]
        columns = self.train[1 :: max(1, len(self.train) // 20_000)]
        return float((dense.compute_kernel_matrix(rows, columns) > 0).mean())


def _write_split(classifier: synthetic.SyntheticClassifier, row_count: int, seed: int, directory: Path) -> None:
    """Write a directory of .npy files one block at a time, so that the rows need not fit in memory."""
    directory.mkdir(parents=True)
    arrays = {
        name: np.lib.format.open_memmap(directory / f"{name}.npy", "w+", example.dtype, (row_count, *example.shape[1:]))
        for name, example in synthetic.to_arrays(classifier.sample_rows(1)).items()
    }

    def write_block(block: slice) -> None:
        rows = classifier.sample_rows(block.stop - block.start, seed=len(SPLITS) * block.start + seed)
        for name, values in synthetic.to_arrays(rows).items():
            arrays[name][block] = values

    map_blocks(write_block, row_count)


def _read_rows(path: Path) -> Rows:
    data = read(path)
    return parse_valid_rows(data.features, data.probs, data.labels)

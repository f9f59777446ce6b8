"""Small data sets with given ids, and readers of what a store holds for each id."""

from synthetic import SyntheticClassifier, as_dataset

from relgraph.core.store.store import load_store

CLASSIFIER = SyntheticClassifier(class_count=3, feature_count=8, noise_std=0.3)


def create_data(ids, seed):
    return as_dataset(CLASSIFIER.sample_rows(len(ids), seed), ids=list(map(str, ids)))


def name_rows(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


def read_labels(directory):
    """Return the labels of the training rows and of the calibration rows, by id."""
    store = load_store(directory).store
    calibration_set = store.calibration.calibration_set
    return (
        dict(zip(store.corpus.ids, store.corpus.labels.tolist(), strict=True)),
        dict(zip(calibration_set.ids, calibration_set.rows.labels.tolist(), strict=True)),
    )


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


def write_decisions(path, labels, dropped_ids=()):
    lines = [f"{row_id},{label},yes,no" for row_id, label in labels.items()]
    lines += [f"{row_id},,yes,yes" for row_id in dropped_ids]
    path.write_text("\n".join(["id,label,confirmed,drop", *lines]))
    return path

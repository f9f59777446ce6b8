"""Converting the documents of format 1 to format 2.

This module uses only the keys in the files, and no names from the code, so it stays correct when those change.
"""

from typing import Any

import numpy as np

from relgraph.core.store.codecs import Arrays
from relgraph.core.store.documents import Document, Documents

type Tree = dict[str, Any]


def add_array(arrays: Arrays, values: Any) -> str:
    """Add an array to a document, and return its name."""
    name = f"upgraded.{len(arrays)}"
    arrays[name] = np.asarray(values)
    return name


def upgrade_documents(documents: Documents, metadata: Tree) -> Documents:
    """Format 1 has one tree for everything, with the training rows inside the model."""
    contents, arrays = documents["contents"][0].tree, documents["arrays"][0].arrays
    noise = _upgrade_noise_model(contents, arrays)
    segment = _upgrade_segment(contents, arrays)
    row_count = len(segment["ids"])
    trees = {
        # The stored noise rate is that for new rows. The training rows' rate is only in the metadata.
        "model": _upgrade_model(contents, arrays) | {"noise": noise | {"rate": metadata["estimated_noise_rate"]}},
        "calibration": _upgrade_calibration(contents, arrays, noise),
        "lineage": {
            "revision": 0,
            "given_rows": row_count,
            "fitted_rows": row_count,
            "changed_rows": 0,
            "unusual_rows": 0,
            "absent": add_array(arrays, []),
        },
        "segment": segment,
        "labels": segment,
    }
    return {role: [Document(tree, arrays)] for role, tree in trees.items()}


def upgrade_baseline(baseline: Tree, arrays: Arrays) -> Tree:
    """Format 1 has no per-class metrics, so each class gets the overall mean -log `outlier_p` and `label_score`."""
    ood_mean, _, class_fractions, *label_means = (arrays[signal["mean"]] for signal in baseline["norms"])

    def create_metric(mean: float, variance: float, tolerance: float) -> Tree:
        fields: Tree = {"means": mean, "mean_errors": variance / 100, "variances": variance, "shares": class_fractions}
        names = {key: add_array(arrays, np.ones(len(class_fractions)) * value) for key, value in fields.items()}
        return {**names, "allowance": tolerance}

    metrics = {"foreign": create_metric(ood_mean.sum(), 1, 0.2)}
    for means in label_means:
        metrics["wrong_labels"] = create_metric(means.sum(), means.sum() + 0.01, 0.04)
    signals = [signal | {"clear_below": signal["calm"]} for signal in baseline["norms"]]
    return {"signals": signals, "harms": metrics, "columns": None}


def _upgrade_noise_model(contents: Tree, arrays: Arrays) -> Tree:
    noise, class_count = contents["model"]["judge"]["noise"], contents["classes"]["count"]
    dense_matrix = np.exp(arrays[noise["mistakes"]]).ravel()
    confusion = {
        "floors": add_array(arrays, np.zeros(class_count)),
        "cells": add_array(arrays, np.arange(len(dense_matrix))),
        "excess": add_array(arrays, dense_matrix),
    }
    return noise | {"confusion": confusion, "judged": add_array(arrays, [True] * class_count)}


def _upgrade_model(contents: Tree, arrays: Arrays) -> Tree:
    """Format 1 compared unscaled features, with no training range and no penalties."""
    space, scale = contents["model"]["atlas"], contents["model"]["judge"]["scale"]
    feature_count = len(arrays[space["whitening"]["mean"]])
    low, high, ones, zeros = (add_array(arrays, np.full(feature_count, value)) for value in (-np.inf, np.inf, 1, 0))
    weights = add_array(arrays, [*arrays[scale["weights"]], 0])
    no_penalties = add_array(arrays, np.zeros(5))
    return {
        "id": contents["model_id"],
        "classes": contents["classes"] | {"outputs": "softmax"},
        "feature_names": contents["feature_names"],
        "settings": contents["model"]["settings"] | {"exact": False},
        "projection": {
            # The radius is estimated by `recalibration`.
            "whitening": space["whitening"] | {"scales": {"low": low, "high": high, "factors": ones}, "copy_radius": 0},
            "origin": zeros,
            "centres": space["landmarks"]["centres"],
            "mean_directions": space["landmarks"]["anchors"],
            "regression": space["residuals"]["coefficients"],
        },
        "outlier_scale": scale | {"weights": weights, "limits": no_penalties, "penalties": no_penalties},
        "head": contents["head"] and contents["head"] | {"fitted": False},
        "lesson": None,
        "gap_fillers": None,
    }


def _upgrade_calibration(contents: Tree, arrays: Arrays, noise: Tree) -> Tree:
    """Its method is an older one, so `recalibration` replaces the placeholders when the store is loaded."""
    calibration = contents["calibration"]
    blanks = [""] * len(arrays[calibration["scores"]])
    placeholder = add_array(arrays, [])
    profile_keys = "low", "high", "body_start", "body_factor", "class_levels", "class_change_rates", "spread"
    return {
        "given": {
            "rows": calibration["rows"],
            "sources": blanks,
            "ids": blanks,
            "false_alarm_rows": contents["false_alarm_rows"],
        },
        "method": calibration["method"] + "/1",
        "calibration": {
            "outlier_scores": calibration["scores"],
            "noise": noise,
            "clear_above": placeholder,
            "errors": None,
        },
        "profile": dict.fromkeys(profile_keys, placeholder),
        "baseline": upgrade_baseline(contents["baseline"], arrays),
        "source_baselines": {
            source: upgrade_baseline(baseline, arrays) for source, baseline in contents["source_baselines"].items()
        },
    }


def _upgrade_segment(contents: Tree, arrays: Arrays) -> Tree:
    model, space = contents["model"], contents["model"]["atlas"]
    row_numbers, labelled_count = arrays[space["training"]["keys"]], space["labelled"]
    # Format 1 stored an unlabelled row under its predicted class, and the cut scores in input order.
    arrays[space["training"]["labels"]][labelled_count:] = -1
    gains = arrays[contents["findings"]["cut_score"]][row_numbers[:labelled_count]] * model["cut_scale"]
    return {
        "nodes": space["training"],
        # The norms were not stored. With these, a row keeps its direction and never matches as a near-duplicate.
        "lengths": add_array(arrays, np.ones(len(row_numbers))),
        "whitened_lengths": add_array(arrays, np.full(len(arrays[space["indexed"]]), np.inf)),
        "ids": np.array(contents["ids"], object)[row_numbers],
        "serials": space["training"]["keys"],
        "confirmed": add_array(arrays, np.zeros(len(row_numbers), bool)),
        "cut": {"sides": model["sides"], "gains": add_array(arrays, gains)},
        "ceilings": add_array(arrays, []),  # Computed by `recalibration`.
        "reference": model["reference"],
        "indexed": space["indexed"],
        "entries": space["entries"],
    }

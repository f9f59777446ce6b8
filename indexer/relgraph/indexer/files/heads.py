"""Reads a classifier's last linear layer from a file."""

import re
from pathlib import Path

import numpy as np

from relgraph.common.inputs.arrays import parse_matrix
from relgraph.core.errors import InputError
from relgraph.indexer.dataset import as_input_errors
from relgraph.indexer.files.directories import open_path
from relgraph.indexer.files.formats import DataFile
lazy from relgraph.core.model.model import Head

BIAS_NAME_BY_WEIGHT_NAME = {"weight": "bias", "coef": "intercept", "coef_": "intercept_"}
"""The parameter names of torch and scikit-learn."""
WEIGHT_NAME_PATTERN = re.compile(rf"(?P<prefix>.*\.|)(?P<parameter>{'|'.join(BIAS_NAME_BY_WEIGHT_NAME)})")


@as_input_errors()
def read_head(path: Path) -> Head:
    """Read `weight` (C, d) and, optionally, `bias` (C,). A weight of shape (1, d) is that of a binary model."""
    file = open_path(path)
    weight_name, bias_name = _find_parameter_names(file)
    weight = parse_matrix(file.load_array(weight_name), f"{path}: the weights", vector_is_row=True).values
    bias = np.zeros(len(weight), np.float32)
    if bias_name in file.names:
        bias = parse_matrix(file.load_array(bias_name), f"{path}: the biases").values.reshape(-1)
    if len(bias) != len(weight):
        raise InputError(
            f"{path}: weight and bias must have shapes (C, d) and (C,), but have {weight.shape} and {bias.shape}"
        )
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise InputError(f"{path}: the layer has values that are not finite")
    if len(weight) == 1:
        # sigmoid(z) is the second entry of softmax(0, z).
        weight = np.vstack([np.zeros_like(weight), weight])
        bias = np.hstack([np.zeros_like(bias), bias])
    return Head(np.array(weight), np.array(bias))


def _find_parameter_names(file: DataFile) -> tuple[str, str]:
    """Return the name of the file's only weight, and the name that its bias has if there is one."""
    matches = list(filter(None, map(WEIGHT_NAME_PATTERN.fullmatch, file.names)))
    if len(matches) != 1:
        raise InputError(
            f"{file.path} must hold one linear layer, as `weight` and `bias`, but has {len(matches)} weights; "
            "save the state_dict of the last layer alone"
        )
    (match,) = matches
    weight_name = match.group()
    bias_name = match["prefix"] + BIAS_NAME_BY_WEIGHT_NAME[match["parameter"]]
    other_names = set(file.names) - {weight_name}
    if other_names and bias_name not in other_names:
        raise InputError(
            f"{file.path} has {min(other_names)!r} in addition to {weight_name!r}; "
            f"if that is the bias, call it {bias_name!r}"
        )
    return weight_name, bias_name

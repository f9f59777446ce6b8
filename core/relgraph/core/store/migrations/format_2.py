"""Converting the documents of format 2 to format 3."""

from typing import Any

import numpy as np

from relgraph.core.store.codecs import Arrays
from relgraph.core.store.documents import Documents
from relgraph.core.store.migrations.format_1 import add_array

FORMAT_2_VOTE_WEIGHT = 1.4
FAULT_KIND_COUNT = 3


def upgrade_documents(documents: Documents, metadata: dict[str, Any]) -> Documents:
    """Format 2 treats all features as embeddings, and records neither held-out nor confirmed calibration rows.

    Calibration rows count as held out if they have ids and no training row has one of them. Equal ids usually mean that
    two files were numbered separately.
    """
    model_tree = documents["model"][0].tree
    tree, arrays = documents["calibration"][0]
    model_tree["encoder"] = None
    for noise_model in (model_tree["noise"], tree["calibration"]["noise"]):
        noise_model["vote_weight"] = FORMAT_2_VOTE_WEIGHT
    for baseline in (tree["baseline"], *tree["source_baselines"].values()):
        add_fault_fractions(baseline, arrays)
    ids = tree["given"]["ids"]
    training_ids = (row_id for segment in documents["segment"] for row_id in segment.tree["ids"])
    is_held_out = (np.array(ids, object) != "") & set(ids).isdisjoint(training_ids)
    tree["given"]["is_held_out"] = add_array(arrays, is_held_out)
    tree["given"]["is_confirmed"] = add_array(arrays, np.zeros(len(ids), bool))
    return documents


def add_fault_fractions(baseline: dict[str, Any], arrays: Arrays) -> None:
    baseline["fault_fractions"] = add_array(arrays, np.zeros(FAULT_KIND_COUNT))

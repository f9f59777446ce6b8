"""Fitting a model's `OodExampleModel`."""

from dataclasses import replace

import numpy as np

from relgraph.core.errors import InputError
from relgraph.core.model.model import Model
from relgraph.core.rows import Rows
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.core.scores.ood_examples import MAX_OOD_EXAMPLES, OodExampleModel, OodExamples
from relgraph.core.scores.outlier import compute_outlier_scores
from relgraph.core.scoring import compute_row_statistics
from relgraph.core.search.corpus import Corpus

TRAINING_SAMPLE_ROWS = 2000


def fit_ood_examples(model: Model, corpus: Corpus, examples: OodExamples | None) -> Model:
    """Return the model with its OOD examples replaced by these."""
    model = replace(model, ood_example_model=None)
    if not examples or not len(examples.rows):
        return model
    if len(examples.rows) > MAX_OOD_EXAMPLES:
        raise InputError(
            f"a store can hold at most {MAX_OOD_EXAMPLES:,} OOD examples, but would have {len(examples.rows):,}"
        )
    whitening = model.projection.whitening

    def whiten_and_score(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        scores = compute_outlier_scores(compute_row_statistics(model, corpus, rows), model.outlier_model)
        return whitening.transform(rows.features), scores

    # An example's near-duplicates would defeat its leave-one-out signals.
    ood_rows = examples.rows[np.unique(whitening.group_duplicates(examples.rows.features))]
    stride = max(1, len(corpus) // TRAINING_SAMPLE_ROWS)
    training_rows = concatenate_rows(
        [segment.get_rows(segment.entry_positions[::stride]) for segment in corpus.segments]
    )
    fitted = OodExampleModel.fit(examples, *whiten_and_score(ood_rows), *whiten_and_score(training_rows))
    return replace(model, ood_example_model=fitted)

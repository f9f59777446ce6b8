"""Recomputing what an older store lacks, or computed with an older method, after it has been decoded."""

from dataclasses import replace

import numpy as np

from relgraph.core.fitting.calibration import CALIBRATION_METHOD, calibrate_model
from relgraph.core.graph.tiles import Tiles
from relgraph.core.model.calibration import Calibration
from relgraph.core.model.model import Model
from relgraph.core.model.whitening import Whitening
from relgraph.core.search.corpus import Corpus
from relgraph.core.search.duplicates import estimate_duplicate_radius
from relgraph.core.search.segment import Segment


def restore_tile_max_probs(segment: Segment) -> Segment:
    """A segment from format 1 has a one-dimensional placeholder, which 0.2.0 also wrote to format 2."""
    if segment.tile_max_probs.ndim == 2:
        return segment
    return replace(segment, tile_max_probs=Tiles.from_nodes(segment.nodes[: segment.labelled_count]).max_probs)


def recalibrate_if_outdated(model: Model, corpus: Corpus, stored: Calibration) -> tuple[Model, Calibration]:
    if stored.method == CALIBRATION_METHOD:
        return model, stored
    whitening = model.projection.whitening
    noise_model = None
    if not whitening.duplicate_radius:  # Format 1.
        radius = estimate_duplicate_radius(whitening.transform(stored.calibration_set.rows.features))
        projection = replace(model.projection, whitening=replace(whitening, duplicate_radius=radius))
        model = replace(model, projection=projection)
        # Its noise rate came from another estimator, so only its own logit offset is consistent with it. A store that
        # was indexed on a GPU used another neighbor search, which invalidates that offset.
        if stored.method.startswith("faiss"):
            noise_model = stored.scores.noise_model
    calibration = calibrate_model(model, corpus, stored.calibration_set, noise_model=noise_model)
    # Format 1 does not record which calibration rows a source's baseline came from, so those baselines are kept.
    return model, replace(calibration, source_baselines=stored.source_baselines | calibration.source_baselines)


def restore_feature_norms(segment: Segment, whitening: Whitening, calibration: Calibration) -> Segment:
    """Recover the feature norms, which format 1 did not store. Editing a segment requires them.

    A row is its unit vector f times a norm L, and its index entry u is parallel to (L f - mean) M. The components of
    L f M and of mean M that are orthogonal to u are therefore equal. If they are nearly 0, any norm is consistent.
    """
    if np.isfinite(segment.whitened_norms).all():
        return segment
    default_norm = float(np.median(np.linalg.norm(calibration.calibration_set.rows.features, axis=1)))
    entries = segment.index.reconstruct_n(0, segment.index.ntotal).astype(np.float64)
    rows = segment.nodes.features[segment.entry_positions] @ whitening.matrix
    mean = whitening.mean @ whitening.matrix
    orthogonal_rows = rows - np.vecdot(rows, entries)[:, None] * entries
    orthogonal_mean = mean - np.vecdot(mean, entries)[:, None] * entries
    ridge = 1e-9 * np.vecdot(rows, rows)
    numerators = np.vecdot(orthogonal_rows, orthogonal_mean) + ridge * default_norm
    norms = numerators / (np.vecdot(orthogonal_rows, orthogonal_rows) + ridge)
    norms = np.where(norms > 0, norms, default_norm).astype(np.float32)
    whitened_norms = np.linalg.norm(norms[:, None] * rows - mean, axis=1)
    return replace(segment, norms=norms[segment.row_entries], whitened_norms=whitened_norms)

"""The processing of a batch of validated requests: score all rows together, then run drift detection per request."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from relgraph.common.errors import BadRequest
from relgraph.common.reports import SourceSummary
from relgraph.common.requests import Request
from relgraph.common.results import Conflicts, Reply
from relgraph.core.errors import is_out_of_memory
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.core.scores.columns import NamedColumns
from relgraph.core.scoring import ScoredBatch, score_rows
from relgraph.core.store.manifest import Manifest
from relgraph.core.store.store import Store
from relgraph.service.engine.metrics import ServiceMetrics
from relgraph.service.errors import InternalError, InvalidArgumentError, ResourceExhaustedError, ServiceError
from relgraph.service.persistence.checkpoints import CheckpointManager
from relgraph.service.sources.alerts import REPLICA_NAME
from relgraph.service.sources.assessor import SourceAssessor
from relgraph.service.sources.registry import SourceRegistry

REPLY_OVERHEAD_BYTES = 4096
REPLY_ROW_BYTES = 256
REPLY_CONFLICT_BYTES = 64
"""These three estimate the memory of a reply."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ServingState:
    """A loaded store and its drift state. All revisions of one fitted model share the same drift state."""

    store: Store
    manifest: Manifest
    sources: SourceRegistry
    checkpoints: CheckpointManager | None
    """None if the drift state is not saved."""

    @property
    def store_id(self) -> str:
        return self.manifest.id


class AssessmentSession(NamedTuple):
    """An assessment in progress. All of its requests are scored by the store that scored the first one."""

    serving: ServingState
    assessor: SourceAssessor


class Job(Struct, frozen=True):
    """A validated request."""

    request: Request
    source_name: str
    labels: np.ndarray
    """(n,) class indices."""
    serving: ServingState
    """The state that the request was validated against. A reload does not change it."""
    assessment: AssessmentSession | None = None

    @property
    def row_count(self) -> int:
        return len(self.labels)

    @property
    def open_assessment(self) -> AssessmentSession | None:
        """The assessment that the caller's next request continues, if this request is not its last."""
        is_last = self.request.delivery and self.request.delivery.last
        return None if is_last else self.assessment

    @property
    def request_bytes(self) -> int:
        """An estimate of the request's memory."""
        request = self.request
        probs_bytes = 0 if request.probs is None else request.probs.nbytes
        return request.features.nbytes + probs_bytes + sum(map(len, request.ids))

    @property
    def reply_bytes(self) -> int:
        row_bytes = REPLY_ROW_BYTES + self.request.conflicts * REPLY_CONFLICT_BYTES
        return REPLY_OVERHEAD_BYTES + self.row_count * row_bytes


def process_jobs(jobs: Sequence[Job], metrics: ServiceMetrics) -> list[Reply | ServiceError]:
    """Return a reply or an error for each job. A job's failure does not affect the other jobs."""
    results = []
    for _, group in groupby(jobs, lambda job: (job.serving, job.request.conflicts, job.request.alpha)):
        results += _process_group(list(group), metrics)
    return results


def _process_group(jobs: Sequence[Job], metrics: ServiceMetrics) -> list[Reply | ServiceError]:
    try:
        scored = score_jobs(jobs)
        metrics.record_batch(scored)
    except Exception as error:
        if "CUDA error" in str(error) and not is_out_of_memory(error):
            raise  # The GPU is unusable until the process restarts. This stops the worker, which fails /healthz.
        if len(jobs) == 1:
            return [_convert_failure(error)]
    else:
        return list(map(_complete_job, jobs, _split_by_job(scored, jobs), strict=True))
    # Retry the jobs separately to isolate the failure. Outside the except block, the traceback's memory has been freed.
    return [result for job in jobs for result in _process_group([job], metrics)]


def score_jobs(jobs: Sequence[Job]) -> ScoredBatch:
    """Score the jobs' rows as one batch. All jobs must have the same store, `conflicts` and `alpha`."""
    request, store = jobs[0].request, jobs[0].serving.store
    model = store.model
    job_rows = [
        model.encode_rows(model.encode_features(job.request.features), job.request.probs, job.labels) for job in jobs
    ]
    rows = job_rows[0] if len(jobs) == 1 else concatenate_rows(job_rows)  # Concatenation would copy a large request.
    return score_rows(model, store.corpus, store.calibration.scores, rows, request.conflicts, request.alpha)


def _split_by_job(scored: ScoredBatch, jobs: Sequence[Job]) -> list[ScoredBatch]:
    if len(jobs) == 1:
        return [scored]
    offsets = accumulate((job.row_count for job in jobs), initial=0)
    return [scored[start:stop] for start, stop in pairwise(offsets)]


def _complete_job(job: Job, scored: ScoredBatch) -> Reply | ServiceError:
    """Pass the job's scored rows to drift detection and to its assessment, and build its reply."""
    request, store = job.request, job.serving.store
    try:
        columns = NamedColumns(scored.scores, store.model.classes, store.corpus.ids_or_blank)
        conflicts = _resolve_conflicts(scored, store) if request.conflicts else None
        alerts = job.serving.sources.observe_rows(job.source_name, scored, request.ids) if request.observe else []
        summaries = _update_assessment(job, scored)
    except ServiceError as error:
        return error
    except Exception as error:  # noqa: BLE001 (it must not fail the other jobs of the batch)
        return _convert_failure(error)
    return Reply(
        row_count=job.row_count,
        columns=columns,
        conflicts=conflicts,
        alerts=alerts or [],
        store_id=job.serving.store_id,
        unwatched=alerts is None,
        summaries=summaries,
        revision=store.lineage.revision,
        replica=REPLICA_NAME,
    )


def _update_assessment(job: Job, scored: ScoredBatch) -> list[SourceSummary]:
    """Add the rows to the job's assessment, if it has one. Return the summaries after the last request."""
    part = job.request.delivery
    if part is None or job.assessment is None:
        return []
    source_names = [name or job.source_name for name in part.sources] or [job.source_name] * job.row_count
    job.assessment.assessor.add_rows(scored, source_names, job.request.alpha)
    return job.assessment.assessor.compute_summaries() if part.last else []


def _resolve_conflicts(scored: ScoredBatch, store: Store) -> Conflicts:
    """Convert corpus positions to the user's ids and labels."""
    if scored.conflicts is None:  # The request has no rows.
        return Conflicts([], [], [], [])
    is_conflict = scored.conflicts.weights > 0
    positions = scored.conflicts.positions[is_conflict]
    return Conflicts(
        counts=is_conflict.sum(1).tolist(),
        ids=store.corpus.ids[positions].tolist(),
        labels=store.model.classes.labels[store.corpus.labels[positions]].tolist(),
        relations=(-scored.conflicts.weights[is_conflict]).tolist(),
    )


def _convert_failure(error: Exception) -> ServiceError:
    """Log an unexpected exception, and return an error that does not reveal its details to the caller."""
    if isinstance(error, BadRequest):  # A cell does not have its column's type.
        return InvalidArgumentError(str(error))
    log.error("scoring failed", exc_info=error)
    error_type = ResourceExhaustedError if is_out_of_memory(error) else InternalError
    return error_type(f"scoring failed with {type(error).__name__}; see the log")

"""The engine: it owns the loaded store and its drift state, and implements every call of the API."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from relgraph.common.reports import DriftAlert, DriftReport, StoreInfo
from relgraph.common.requests import DEFAULT_ALPHA, Request
from relgraph.common.results import Reply
from relgraph.core.classes import UNLABELLED
from relgraph.core.device_check import select_verified_device
from relgraph.core.errors import StoreError
from relgraph.core.rows import Rows
from relgraph.core.scoring import score_rows
from relgraph.core.store.manifest import Manifest
from relgraph.core.store.store import Store, StoreSnapshot, load_store
from relgraph.service.config import Config
from relgraph.service.engine import validation
from relgraph.service.engine.metrics import ServiceMetrics
from relgraph.service.engine.pipeline import AssessmentSession, Job, ServingState, process_jobs
from relgraph.service.errors import FailedPreconditionError, ServiceError
from relgraph.service.persistence.checkpoints import CheckpointManager
from relgraph.service.persistence.directory import acquire_slot
from relgraph.service.persistence.files import read_history
from relgraph.service.sources.alerts import REPLICA_NAME, AlertBroker, AlertQueue
from relgraph.service.sources.assessor import SourceAssessor
from relgraph.service.sources.registry import OperatorDecision, SourceRegistry
from relgraph.service.sources.status import create_drift_report

POLL_SECONDS = 0.25
"""The interval at which the store directory and the shared state directory are checked for changes."""
RELOAD_RETRY_SECONDS = 30

log = logging.getLogger(__name__)


class Engine:
    """Thread-safe. Every method blocks."""

    def __init__(self, config: Config, state_directory: Path | None, metrics: ServiceMetrics) -> None:
        """Load the store. Without a `state_directory`, the drift state is kept only in memory."""
        self.config = config
        self.metrics = metrics
        self.alert_broker = AlertBroker()
        self._reload_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._should_retry_erasure = False
        Manifest.read_from(config.store)  # A mistyped path must fail before a state directory is created for it.
        with ExitStack() as resources:
            self._slot = None
            if state_directory:
                self._slot = resources.enter_context(acquire_slot(state_directory))
                for slot_directory in self._slot.list_all_slots():
                    self.alert_broker.history.merge_alerts(read_history(slot_directory))
            self._start_serving(self._load_store())
            self._erase_absent_ids()
            metrics.register_drift_collector(lambda: self.serving.sources)

            if state_directory:
                resources.callback(lambda: self._save_state(self.serving))
                resources.callback(_start_thread(self._run_maintenance_loop, "drift state").join)
            if config.follow:
                resources.callback(_start_thread(self._poll_store, "store poller").join)
            self._resources = resources.pop_all()

    def close(self) -> None:
        """End all alert subscriptions, save the drift state, and release the slot in the state directory."""
        self._stop_event.set()
        self.alert_broker.close()
        self._resources.close()

    def create_job(self, request: Request, assessment: AssessmentSession | None = None) -> Job:
        """Validate a request against the current store, or against that of the `assessment` that it continues."""
        serving = assessment.serving if assessment else self.serving
        store = serving.store
        if request.delivery and not assessment:
            assessment = AssessmentSession(serving, SourceAssessor(serving.sources, store.drift_context))
        request = validation.validate_request(request, store)
        labels = validation.encode_request_labels(request.labels, len(request.features), store.model.classes)
        return Job(request, validation.parse_source_name(request.source), labels, serving, assessment)

    def process_batch(self, jobs: Sequence[Job]) -> list[Reply | ServiceError]:
        return process_jobs(jobs, self.metrics)

    def process_job(self, job: Job) -> Reply:
        (result,) = self.process_batch([job])
        if isinstance(result, ServiceError):
            raise result
        return result

    def get_store_info(self) -> StoreInfo:
        serving = self.serving
        store, model = serving.store, serving.store.model
        return StoreInfo(
            store_id=serving.store_id,
            revision=store.lineage.revision,
            model_id=model.model_id or "",
            training_rows=len(store.corpus),
            calibration_rows=len(store.calibration.calibration_set.rows),
            features=model.column_count,
            class_numbers=model.classes.integer_labels,
            class_names=list(model.classes.names) if model.classes.names else None,
            feature_names=list(model.feature_names),
            ignored_features=list(model.ignored_names),
            has_head=model.head is not None,
            device=store.corpus.device.name,
            replica=REPLICA_NAME,
        )

    def get_drift_report(self) -> DriftReport:
        return create_drift_report(self.serving.sources)

    def get_alert_history(self) -> list[DriftAlert]:
        return self.alert_broker.history.get_alerts()

    def subscribe_to_alerts(self, notify: Callable[[], object]) -> AbstractContextManager[AlertQueue]:
        """Like `AlertBroker.subscribe_to_alerts`, after refreshing the attribution of the firing alerts."""
        self.alert_broker.refresh_attribution(self.serving.sources.get_firing_alerts())
        return self.alert_broker.subscribe_to_alerts(notify)

    def accept_baseline(self, source_name: str) -> int:
        """Make a source's recent traffic its baseline. Return the number of rows that it was fitted on."""
        serving = self.serving
        source_name = validation.parse_source_name(source_name)
        baseline, row_count = serving.sources.fit_baseline(source_name)
        self._commit_decision(serving, OperatorDecision(source_name, time.time(), baseline))
        log.info("baseline accepted", extra={"source": source_name, "rows": row_count})
        return row_count

    def delete_sources(self, name_or_pattern: str) -> None:
        serving = self.serving
        name_or_pattern = validation.parse_source_name(name_or_pattern)
        self._commit_decision(serving, serving.sources.plan_deletion(name_or_pattern))
        log.info("source forgotten", extra={"source": name_or_pattern})

    def reload_store(self, *, force: bool = False) -> StoreInfo:
        """Switch to the store that is now in the directory. The current one serves meanwhile, and if this fails."""
        with self._reload_lock:
            previous = self.serving
            try:
                current = self._load_store_if_changed(previous, force)
            except Exception as error:  # No defect of the new store may interrupt the service.
                self.metrics.reloads.labels("refused").inc()
                log.error("store refused", extra={"reason": str(error)})
                raise FailedPreconditionError(
                    f"reload of {self.config.store} failed: {error}; still serving store_id={previous.store_id}"
                ) from error
            self.metrics.reloads.labels("ok").inc()
            if current.store_id != previous.store_id:
                self._swap_store(previous, current)
            # Even if the digests are unchanged: an id may have been sent again since it was first erased.
            self._erase_absent_ids()
            return self.get_store_info()

    def _load_store_if_changed(self, previous: ServingState, force: bool) -> ServingState:
        manifest = Manifest.read_from(self.config.store)
        if manifest.id != previous.store_id:
            return self._load_store(previous, force=force)
        manifest.verify_checksums(self.config.store)  # A corrupt copy would otherwise only fail the next start.
        return previous

    def _load_store(self, previous: ServingState | None = None, *, force: bool = False) -> ServingState:
        snapshot = StoreSnapshot(previous.store, previous.manifest) if previous else None
        store, manifest = load_store(self.config.store, select_verified_device(self.config.device), snapshot)
        if previous and not force:
            validation.check_compatibility(store.model, previous.store.model)
        _run_warmup(store)
        if previous and previous.manifest.fit_id == manifest.fit_id:
            return ServingState(store, manifest, previous.sources, previous.checkpoints)
        sources = SourceRegistry(store, self.config, self.alert_broker)
        checkpoints = None
        if self._slot:
            checkpoints = CheckpointManager(self._slot, manifest.fit_id, sources, self.alert_broker.history)
            checkpoints.restore_latest_state()
        return ServingState(store, manifest, sources, checkpoints)

    def _swap_store(self, previous: ServingState, current: ServingState) -> None:
        if current.sources is previous.sources:
            current.sources.apply_revision(current.store)
            self._start_serving(current)
        else:
            # The old fit's alerts are about to be published and its state saved, which must not spread erased ids.
            if len(current.store.lineage.absent_digests):
                previous.sources.erase_ids(current.store.lineage.match_absent_ids)
            previous.sources.stop_serving()
            self._start_serving(current)
            self._save_state(previous)

    def _start_serving(self, serving: ServingState) -> None:
        serving.sources.start_serving()
        self.serving = serving
        identity = {"store_id": serving.store_id, "model_id": serving.store.model.model_id or ""}
        self.metrics.store_info.info(identity | {"device": serving.store.corpus.device.name})
        log.info("store loaded", extra=identity)

    def _erase_absent_ids(self) -> None:
        """Remove the ids that were erased from the store from the drift state and the history, also on disk."""
        serving = self.serving
        lineage = serving.store.lineage
        self._should_retry_erasure = False
        if not len(lineage.absent_digests):
            return
        serving.sources.erase_ids(lineage.match_absent_ids)
        self.alert_broker.erase_ids(lineage.match_absent_ids)
        self._save_state(serving)
        if serving.checkpoints:
            with self._log_save_failures():
                try:
                    serving.checkpoints.erase_saved_ids(lineage.match_absent_ids)
                except OSError:
                    self._should_retry_erasure = True
                    raise

    def _commit_decision(self, serving: ServingState, decision: OperatorDecision) -> None:
        """Write the decision to disk, and only then apply it."""
        try:
            if serving.checkpoints:
                serving.checkpoints.save_decision(decision)
        except OSError as error:
            self.metrics.snapshot_failures.inc()
            raise FailedPreconditionError(
                f"nothing was changed, because the decision could not be saved: {error}"
            ) from error
        serving.sources.apply_decision(decision)
        if serving.sources is not self.serving.sources:
            raise FailedPreconditionError(
                f"store_id={serving.store_id} was replaced during this call, so the call has no effect"
            )

    def _poll_store(self) -> None:
        """Reload whenever the store changes. A rejected store is retried, since it may have been partially copied."""
        attempted_store_id = ""
        retry_time = 0.0
        while not self._stop_event.wait(POLL_SECONDS):
            with suppress(StoreError, OSError, ServiceError):
                store_id = Manifest.read_from(self.config.store).id
                is_backing_off = store_id == attempted_store_id and time.monotonic() <= retry_time
                if store_id != self.serving.store_id and not is_backing_off:
                    attempted_store_id = store_id
                    retry_time = time.monotonic() + RELOAD_RETRY_SECONDS
                    self.reload_store()

    def _run_maintenance_loop(self) -> None:
        last_save_time = time.monotonic()
        while not self._stop_event.wait(min(POLL_SECONDS, self.config.snapshot_seconds)):
            with self._log_save_failures():
                self._sync_with_replicas()
            if time.monotonic() >= last_save_time + self.config.snapshot_seconds:
                last_save_time = time.monotonic()
                self._save_state(self.serving)
                if self._should_retry_erasure:
                    self._erase_absent_ids()

    def _sync_with_replicas(self) -> None:
        """Apply the decisions that were made through other replicas, and restore the state of those that stopped."""
        checkpoints = self.serving.checkpoints
        if self._slot and checkpoints:
            checkpoints.apply_saved_decisions()
            for slot_directory in self._slot.poll_released_slots():
                checkpoints.restore_from_slot(slot_directory)
                self._erase_absent_ids()

    def _save_state(self, serving: ServingState) -> None:
        if serving.checkpoints:
            with self._log_save_failures():
                serving.sources.delete_expired_sources()
                serving.checkpoints.save_state()

    @contextmanager
    def _log_save_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (the maintenance thread must keep running)
            self.metrics.snapshot_failures.inc()
            log.error("drift state not saved", extra={"reason": str(error)})


def _start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def _run_warmup(store: Store) -> None:
    """Make the corpus build its tiles and Triton compile each kernel variant, so that no request waits for that."""
    # The row is synthetic, because erasure may have removed every row of the store.
    class_count = store.model.classes.count
    features = np.ones((1, store.model.feature_count), np.float32)
    probs = np.full((1, class_count), 1 / class_count, np.float32)
    for label, conflict_count in ((0, 0), (UNLABELLED, 1)):
        rows = Rows(features, probs, np.array([label]))
        score_rows(store.model, store.corpus, store.calibration.scores, rows, conflict_count, DEFAULT_ALPHA)

"""Load generators for the soak test, well-behaved and misbehaving, and statistics that account for every row sent."""

import asyncio
from collections import Counter, deque
from contextlib import aclosing
from dataclasses import dataclass, field

import numpy as np
from synthetic import CLASS_NAMES, to_arrays

from relgraph.client import AsyncClient, BadRequest, Unavailable
from relgraph.common.requests import DEFAULT_ALPHA
from relgraph.core.rows import Status
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.core.scoring import score_rows
from relgraph.core.store.store import load_store

CONFLICT_COUNT = 3
BATCH_ROW_COUNTS = (1, 1, 4, 16, 17, 64, 200)
"""On both sides of the low-latency queue's row limit, so that a stream keeps switching between the queues."""
MEAN_BATCH_INTERVAL_SECONDS = 0.25
"""This limits the whole soak test to about one CPU core."""
STALL_SECONDS = 3
STALLED_BATCH_ROW_COUNT = 2000
"""While a client has stopped reading, it keeps sending batches of this size."""


def sample_mixed_rows(data_generator):
    """Return in-distribution and out-of-distribution rows, including some with each kind of invalid value."""
    in_distribution_rows = data_generator.sample_rows(3600, seed=200)
    ood_rows = data_generator.sample_ood_rows(400, seed=201)
    rows = concatenate_rows([in_distribution_rows, ood_rows])
    rows.features[0::100, 3] = np.nan
    rows.features[1::100] = 0
    rows.probs[2::100] = 0.9
    rows.labels[3::100] = data_generator.class_count
    return rows


class ScoreOracle:
    """The expected scores of `rows` under each store, computed without a server."""

    def __init__(self, rows, store_directories):
        self.rows = rows
        self._scores_by_store_id = {}
        for store_directory in store_directories:
            store, manifest = load_store(store_directory)
            self._scores_by_store_id[manifest.id] = score_rows(
                store.model, store.corpus, store.calibration.scores, rows, CONFLICT_COUNT, DEFAULT_ALPHA
            )

    def check_scores(self, row_indices, actual):
        """`row_indices` are random, so a response that is lost, duplicated or out of order cannot match."""
        (store_id,) = actual.store_ids
        expected = self._scores_by_store_id[store_id][row_indices]
        assert actual.status.tolist() == [Status(status).name.lower() for status in expected.scores["status"]]
        label_names = [*CLASS_NAMES, ""]
        assert actual.suggested_label.tolist() == [label_names[index] for index in expected.scores["suggested_label"]]
        for name in ("outlier_score", "outlier_p", "label_score", "relation_outlier", "cut_score"):
            np.testing.assert_allclose(getattr(actual, name), expected.scores[name], 1e-3, 1e-3, err_msg=name)
        relations = np.zeros((len(actual), CONFLICT_COUNT))
        for row_index, conflicts in enumerate(actual.conflicts):
            relations[row_index, : len(conflicts)] = [conflict.relation for conflict in conflicts]
        np.testing.assert_allclose(relations, -expected.conflicts.weights, atol=1e-4)


@dataclass
class SoakStatistics:
    sent_row_count: int = 0
    scored_row_counts: Counter = field(default_factory=Counter)
    """By store id."""
    status_counts: Counter = field(default_factory=Counter)
    """Scored rows, by row status."""
    failed_row_counts: Counter = field(default_factory=Counter)
    """Rows without a response, by the outcome of their stream."""
    outcome_counts: Counter = field(default_factory=Counter)
    """Streams, by outcome: complete, cancelled, rejected, or the lower-case name of an `Unavailable` error."""
    max_pending_row_count: int = 0
    """The largest number of rows that a client could send without reading a response."""


class MalformedRowIndices(list):
    """The row indices of a batch that was sent with one feature column missing."""


class LoadGenerator:
    """Opens one stream after another until `stop_event` is set.

    `behaviour` is "steady", "small batches", "cancelling", "malformed" or "stalling". The last three misbehave halfway
    through each stream.
    """

    def __init__(self, behaviour, seed, oracle, statistics, stop_event):
        self._behaviour = behaviour
        self._source = f"{behaviour}-{seed}"
        self._oracle = oracle
        self._statistics = statistics
        self._stop_event = stop_event
        self._rng = np.random.default_rng(seed)

    async def run(self, target):
        async with AsyncClient(target) as client:
            while not self._stop_event.is_set():
                pending_batches = deque()  # The row indices of each batch that has no response yet.
                try:
                    outcome = await self._run_stream(client, pending_batches)
                except Unavailable as error:
                    outcome = type(error).__name__.lower()
                except BadRequest:
                    assert self._behaviour == "malformed"
                    assert isinstance(pending_batches[0], MalformedRowIndices), (
                        "every batch before the malformed one must get a response"
                    )
                    outcome = "rejected"
                self._statistics.outcome_counts[outcome] += 1
                self._statistics.failed_row_counts[outcome] += sum(map(len, pending_batches))

    async def _run_stream(self, client, pending_batches):
        batch_count = int(self._rng.integers(4, 60))
        stall_event = asyncio.Event()
        batches = self._generate_batches(batch_count, pending_batches, stall_event)
        response_count = 0
        async with aclosing(client.stream(batches, source=self._source, conflicts=CONFLICT_COUNT)) as stream:
            async for scores in stream:
                self._oracle.check_scores(pending_batches.popleft(), scores)
                self._statistics.scored_row_counts[scores.store_ids[0]] += len(scores)
                self._statistics.status_counts.update(scores.status.tolist())
                response_count += 1
                if response_count == batch_count // 2:
                    if self._behaviour == "cancelling":
                        return "cancelled"
                    if self._behaviour == "stalling":
                        await self._stop_reading(stall_event, pending_batches)
        assert not pending_batches
        assert self._behaviour != "malformed" or self._stop_event.is_set()
        return "complete"

    async def _stop_reading(self, stall_event, pending_batches):
        stall_event.set()
        await asyncio.sleep(STALL_SECONDS)
        stall_event.clear()
        pending_row_count = sum(map(len, pending_batches))
        self._statistics.max_pending_row_count = max(self._statistics.max_pending_row_count, pending_row_count)

    async def _generate_batches(self, batch_count, pending_batches, stall_event):
        if self._behaviour == "small batches":
            await asyncio.sleep(MEAN_BATCH_INTERVAL_SECONDS)
            for _ in range(5 * batch_count):
                yield self._create_batch(8, pending_batches)
            return
        for batch_index in range(batch_count):
            while stall_event.is_set():
                yield self._create_batch(STALLED_BATCH_ROW_COUNT, pending_batches)
            if self._stop_event.is_set():
                return
            is_malformed = self._behaviour == "malformed" and batch_index == batch_count // 2
            yield self._create_batch(self._rng.choice(BATCH_ROW_COUNTS), pending_batches, is_malformed)
            # Half of the batches follow immediately, so that cancellations and errors happen with others in flight.
            await asyncio.sleep(self._rng.choice([0, self._rng.exponential(2 * MEAN_BATCH_INTERVAL_SECONDS)]))

    def _create_batch(self, row_count, pending_batches, is_malformed=False):
        row_indices = self._rng.integers(len(self._oracle.rows), size=row_count)
        batch = {name: values[row_indices] for name, values in to_arrays(self._oracle.rows).items()}
        if is_malformed:
            batch["features"] = batch["features"][:, 1:]
        pending_batches.append(MalformedRowIndices(row_indices) if is_malformed else row_indices)
        self._statistics.sent_row_count += len(row_indices)
        return batch

"""Random sequences of updates with colliding ids, checked against a plain dict."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from stored_rows import CLASSIFIER, create_data, read_labels, write_decisions
from synthetic import as_dataset

from relgraph.core.store.store import load_store
from relgraph.indexer import refitting
from relgraph.indexer.index import index
from relgraph.indexer.update import update


class StoreMachine(RuleBasedStateMachine):
    """Random operations on a store whose ids collide, against dictionaries from id to label."""

    def __init__(self):
        super().__init__()
        self.temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self.temporary_directory.name, "store")
        self.rng = np.random.default_rng(0)
        self.erased_ids = set()

    def teardown(self):
        self.temporary_directory.cleanup()

    def create_data(self, ids):
        return create_data(ids, seed=int(self.rng.integers(1 << 30)))

    def choose_ids(self, count):
        return self.rng.choice(sorted(self.training), count, replace=False).tolist()

    def run_update(self, **changes):
        summary = update(self.directory, trust_class_order=True, **changes).summary
        # A refit may exclude calibration rows that have become near-duplicates, and must report them.
        stored_ids = set().union(*read_labels(self.directory))
        for _ in range(summary.get("duplicates_dropped", 0)):
            excluded_id = min((self.training.keys() | self.calibration.keys()) - stored_ids)
            (self.training if excluded_id in self.training else self.calibration).pop(excluded_id)
            self.confirmed_ids.discard(excluded_id)
        return summary

    @initialize(is_held_out=st.booleans())
    def create_store(self, is_held_out):
        self.index_again(is_held_out)

    @rule(is_held_out=st.booleans())
    def index_again(self, is_held_out):
        data, calibration = self.create_data(range(500)), self.create_data(range(200))
        options = {"hold_out": 0.4} if is_held_out else {"calibration": calibration}
        metadata = index(data, self.directory, trust_class_order=True, **options).metadata
        self.training = dict(zip(data.ids, data.labels.tolist(), strict=True))
        self.calibration = (
            {} if is_held_out else dict(zip("calibration-" + calibration.ids, calibration.labels.tolist(), strict=True))
        )
        self.confirmed_ids = set()
        self.erased_ids = set()
        excluded_ids = (self.training.keys() | self.calibration.keys()) - set().union(*read_labels(self.directory))
        assert len(excluded_ids) == metadata["duplicates_dropped"]
        for row_id in excluded_ids:
            (self.training if row_id in self.training else self.calibration).pop(row_id)

    @rule(count=st.sampled_from([1, 40]))
    def add_rows_again(self, count):
        data = self.create_data(self.choose_ids(count))
        for row_id, label in zip(data.ids, data.labels.tolist(), strict=True):
            if row_id not in self.confirmed_ids:
                self.training[row_id] = label
        assert self.run_update(add=data)["replaced"] == count

    @rule()
    def add_rows_without_ids(self):
        rows = CLASSIFIER.sample_rows(10, seed=int(self.rng.integers(1 << 30)))
        update(self.directory, add=as_dataset(rows), trust_class_order=True)
        new_ids = sorted(read_labels(self.directory)[0].keys() - self.training.keys(), key=int)
        assert self.erased_ids.isdisjoint(new_ids)
        self.training |= dict(zip(new_ids, rows.labels.tolist(), strict=True))

    @rule(dropped_count=st.sampled_from([0, 3]))
    def review_labels(self, dropped_count):
        ids = self.choose_ids(30)
        labels = {row_id: int(self.rng.integers(3)) for row_id in ids[dropped_count:]}
        changed_count = sum(self.training[row_id] != label for row_id, label in labels.items())
        self.training |= labels
        self.confirmed_ids |= labels.keys()
        self.remove_expected_rows(ids[:dropped_count])
        path = write_decisions(self.directory.with_name("decisions.csv"), labels, ids[:dropped_count])
        summary = self.run_update(relabel=path)
        assert (summary["relabelled"], summary["removed"]) == (changed_count, dropped_count)

    @rule()
    def erase_rows_and_repeat_earlier_erasures(self):
        ids = {*self.choose_ids(5), max(self.training, key=int)}
        self.remove_expected_rows(ids)
        assert self.run_update(remove=self.erased_ids)["removed"] == len(ids)

    @rule()
    def refit_model(self):
        (row_id,) = self.choose_ids(1)
        self.confirmed_ids.add(row_id)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(refitting, "MAX_CHANGED_FRACTION", -1)
            assert self.run_update(relabel={row_id: self.training[row_id]})["refitted"]

    def remove_expected_rows(self, ids):
        self.erased_ids.update(ids)
        for row_id in ids:
            del self.training[row_id]

    @invariant()
    def check_store_matches_the_dictionaries(self):
        store = load_store(self.directory).store
        training, calibration = read_labels(self.directory)
        assert len(list(store.iter_ids())) == len(self.training) + len(self.calibration)
        assert training | calibration == self.training | self.calibration
        assert self.calibration.keys() <= calibration.keys()


TestStoreMachine = StoreMachine.TestCase
TestStoreMachine.settings = settings(max_examples=8, stateful_step_count=10)

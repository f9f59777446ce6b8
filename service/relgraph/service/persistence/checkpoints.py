"""Synchronization of the in-memory drift state with the state directory."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from relgraph.core.drift.observations import IdMatcher
from relgraph.core.store.directory import sync_to_disk
from relgraph.service.persistence import migrations, schema
from relgraph.service.persistence.directory import (
    CORRUPT_FILE_SUFFIX,
    TEMPORARY_FILE_PREFIX,
    StateSlot,
    get_file_name,
    list_state_files,
    write_atomically,
)
from relgraph.service.persistence.files import encode_state_file, read_history, read_state_file, write_history
from relgraph.service.sources.alerts import AlertHistory, erase_alert_ids
from relgraph.service.sources.registry import OperatorDecision, SourceRegistry
from relgraph.service.sources.source import TrackedSource


class _FileVersion(NamedTuple):
    """It changes whenever the file is replaced, and the newest file has the highest one."""

    modification_time_ns: int
    inode: int


class CheckpointManager:
    """Saves and restores the sources of one fitted model, and the alert history. Thread-safe."""

    def __init__(self, slot: StateSlot, fit_id: str, sources: SourceRegistry, history: AlertHistory) -> None:
        self._slot = slot
        self._fit_id = fit_id
        self._sources = sources
        self._history = history
        self._source_directory = slot.directory / fit_id
        self._decision_directory = slot.decisions_directory / fit_id
        self._decisions: dict[Path, OperatorDecision | None] = {}
        self._decision_versions: dict[Path, _FileVersion] = {}

    def restore_latest_state(self) -> None:
        """Restore each source from its newest file in any slot."""
        paths = []
        for slot_directory in self._slot.list_all_slots():
            paths += list_state_files(slot_directory / self._fit_id)
        newest_paths = {path.name: path for path in sorted(paths, key=_get_file_version)}
        self._restore_sources(newest_paths.values())

    def restore_from_slot(self, slot_directory: Path) -> None:
        """Continue from the state of a replica that has stopped, as in a rolling restart."""
        self._history.merge_alerts(read_history(slot_directory))
        self._restore_sources(list_state_files(slot_directory / self._fit_id))

    def save_state(self) -> None:
        """Write the sources and the history if they have changed, and delete the files of deleted sources."""
        with self._slot.write_lock:
            source_by_file_name = {get_file_name(source.name): source for source in self._sources.list_sources()}
            for path in list_state_files(self._source_directory):
                if path.name not in source_by_file_name:
                    path.unlink(missing_ok=True)
            for file_name, source in source_by_file_name.items():
                if source.is_dirty:
                    _save_source(source, self._source_directory / file_name)
            if self._history.is_dirty:
                self._save_history()

    def save_decision(self, decision: OperatorDecision) -> None:
        """Durable: the file and all directories that lead to it are synced."""
        path = self._decision_directory / get_file_name(f"{decision.is_pattern:d}{decision.name}")
        write_atomically(path, encode_state_file(schema.DECISION, decision))
        for directory in path.parents[:3]:
            sync_to_disk(directory)

    def apply_saved_decisions(self, *, force: bool = False) -> None:
        """Replay the decisions of all replicas in time order, if any file has changed or `force` is set."""
        with self._slot.write_lock:
            has_changed = self._read_changed_decisions()
            if not (has_changed or force):
                return
            decisions = sorted(filter(None, self._decisions.values()), key=lambda decision: decision.time)
            for index, decision in enumerate(decisions):
                is_superseded = decision.accepted_baseline and any(
                    later.match_source(decision.name) for later in decisions[index + 1 :]
                )
                if not is_superseded:
                    self._sources.apply_decision(decision)

    def erase_saved_ids(self, match_erased: IdMatcher) -> None:
        """Erase ids from the files of all fits, in every slot that no other replica holds."""
        with self._slot.write_lock:
            for slot_directory in self._slot.list_writable_slots():
                _erase_ids_in_slot(slot_directory, match_erased)

    def _restore_sources(self, paths: Iterable[Path]) -> None:
        with self._slot.write_lock:
            for path in paths:
                state = read_state_file(schema.SOURCE, path)
                if state:
                    migrations.restore_column_state(state.monitor, self._sources.model.feature_count)
                    self._sources.restore_source(state)
            # The files may predate decisions that this replica has already applied.
            self.apply_saved_decisions(force=True)

    def _read_changed_decisions(self) -> bool:
        """Return whether any file was new or had been replaced."""
        versions = {path: _get_file_version(path) for path in list_state_files(self._decision_directory)}
        changed_paths = [path for path, version in versions.items() if version != self._decision_versions.get(path)]
        self._decisions |= {path: read_state_file(schema.DECISION, path) for path in changed_paths}
        self._decision_versions |= versions
        return bool(changed_paths)

    def _save_history(self) -> None:
        self._history.is_dirty = False  # Cleared first, so that an alert that arrives during the write sets it again.
        try:
            write_history(self._slot.directory, self._history.get_alerts())
        except OSError:
            self._history.is_dirty = True
            raise


def _save_source(source: TrackedSource, path: Path) -> None:
    with source.lock:
        snapshot = source.state.create_snapshot()
        source.is_dirty = False
    try:
        write_atomically(path, encode_state_file(schema.SOURCE, snapshot))
    except OSError:
        source.is_dirty = True
        raise


def _erase_ids_in_slot(slot_directory: Path, match_erased: IdMatcher) -> None:
    # A process that was killed during a save leaves a temporary file, which may be incomplete.
    _delete_files(slot_directory, f"{TEMPORARY_FILE_PREFIX}*")

    alerts = read_history(slot_directory)
    erased_alerts = erase_alert_ids(alerts, match_erased)
    if erased_alerts != alerts:
        write_history(slot_directory, erased_alerts)

    for fit_directory in filter(Path.is_dir, slot_directory.iterdir()):
        for path in list_state_files(fit_directory):
            state = read_state_file(schema.SOURCE, path)
            if state and state.monitor.erase_ids(match_erased):
                write_atomically(path, encode_state_file(schema.SOURCE, state))

    # A corrupt file cannot be searched for ids.
    _delete_files(slot_directory, f"*{CORRUPT_FILE_SUFFIX}")


def _delete_files(directory: Path, pattern: str) -> None:
    for path in directory.rglob(pattern):
        path.unlink(missing_ok=True)


def _get_file_version(path: Path) -> _FileVersion:
    try:
        stat_result = path.stat()
    except FileNotFoundError:  # Its replica has just deleted it.
        return _FileVersion(0, 0)
    return _FileVersion(stat_result.st_mtime_ns, stat_result.st_ino)

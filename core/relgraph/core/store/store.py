"""The contents of a store, and how they are saved and loaded."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import faiss
from safetensors import SafetensorError

from relgraph.core.drift.baseline import DriftContext
from relgraph.core.errors import StoreError
from relgraph.core.graph.nodes import Nodes
from relgraph.core.model.calibration import Calibration
from relgraph.core.model.model import Model
from relgraph.core.runtime.devices import CPU, Device
from relgraph.core.search.corpus import Corpus
from relgraph.core.search.index import Index
from relgraph.core.search.segment import Segment
from relgraph.core.store import schema
from relgraph.core.store.directory import open_staging_directory, sync_to_disk
from relgraph.core.store.documents import Document, Documents, parse_document, read_bytes, write_document, write_index
from relgraph.core.store.lineage import Lineage
from relgraph.core.store.manifest import FORMAT_VERSION, MANIFEST_NAME, Manifest, StoreFile, compute_checksum
from relgraph.core.store.migrations import format_1, format_2, recalibration

MIGRATIONS: dict[int, Callable[[Documents, dict[str, Any]], Documents]] = {
    1: format_1.upgrade_documents,
    2: format_2.upgrade_documents,
}
"""Keyed by the version that each converts to the next."""

type _SegmentFiles = tuple[StoreFile, StoreFile]
"""A segment's two immutable files, its rows and its index, which revisions can share."""


@dataclass(frozen=True)
class Store:
    model: Model
    corpus: Corpus
    calibration: Calibration
    lineage: Lineage

    @cached_property
    def drift_context(self) -> DriftContext:
        return DriftContext(
            duplicate_radius=self.model.projection.whitening.duplicate_radius,
            column_profile=self.calibration.column_profile,
            error_model=self.calibration.scores.error_model,
            false_alarm_rows=self.calibration.calibration_set.false_alarm_rows,
        )

    def iter_ids(self) -> Iterator[str]:
        """Yield the ids of the training rows, the calibration rows and the OOD examples."""
        ood_model = self.model.ood_example_model
        return chain(self.corpus.ids, self.calibration.calibration_set.ids, ood_model.examples.ids if ood_model else ())


class StoreSnapshot(NamedTuple):
    """A store in memory, and the manifest that it was loaded from."""

    store: Store
    manifest: Manifest

    @property
    def segments_by_files(self) -> dict[_SegmentFiles, Segment]:
        return dict(zip(_get_segment_files(self.manifest), self.store.corpus.segments, strict=False))


def save_store(
    store: Store, metadata: dict[str, Any], directory: Path, previous: StoreSnapshot | None = None
) -> Manifest:
    """Write a store atomically.

    If it is a revision of the `previous` store in that directory, the files of unchanged segments are reused, and so is
    the fit id unless the model has a new projection.
    """
    files_by_index = (
        {id(segment.index): files for files, segment in previous.segments_by_files.items()} if previous else {}
    )
    is_same_fit = previous and store.model.projection is previous.store.model.projection
    file_numbers = count()
    with open_staging_directory(directory) as staging_directory:
        if previous and Manifest.read_from(directory).id != previous.manifest.id:
            raise StoreError(
                f"{directory} was changed from another machine meanwhile, so nothing was written; try again"
            )

        def submit_file(role: str, write: Callable[[Path], None]) -> Future[StoreFile]:
            return pool.submit(_write_file, staging_directory / f"{role}.{next(file_numbers)}", write)

        try:
            with ThreadPoolExecutor() as pool:
                pending: list[Future[StoreFile] | StoreFile] = [
                    submit_file("model", partial(write_document, schema.MODEL, store.model)),
                    submit_file("calibration", partial(write_document, schema.CALIBRATION, store.calibration)),
                    submit_file("lineage", partial(write_document, schema.LINEAGE, store.lineage)),
                ]
                for segment in store.corpus.segments:
                    pending.append(submit_file("labels", partial(write_document, schema.LABELS, segment)))
                    pending += files_by_index.get(id(segment.index)) or (
                        submit_file("segment", partial(write_document, schema.SEGMENT, segment)),
                        submit_file("index", partial(write_index, segment.index)),
                    )
            files = [file if isinstance(file, StoreFile) else file.result() for file in pending]
        except (OSError, RuntimeError, SafetensorError) as error:
            raise StoreError(f"could not write {directory}: {error}") from error
        manifest = Manifest.from_files(metadata, files, previous.manifest.fit_id if previous and is_same_fit else None)
        (staging_directory / MANIFEST_NAME).write_text(manifest.to_json(), encoding="ascii")
    return manifest


def _write_file(temporary_path: Path, write: Callable[[Path], None]) -> StoreFile:
    """The path's stem is the file's role. The checksum is computed while the file is synced."""
    write(temporary_path)
    with ThreadPoolExecutor(1) as pool:
        checksum = pool.submit(compute_checksum, temporary_path)
        sync_to_disk(temporary_path)
    file = StoreFile(temporary_path.stem, checksum.result())
    temporary_path.rename(temporary_path.with_name(file.name))
    return file


def load_store(
    directory: Path, device: Device = CPU, previous: StoreSnapshot | None = None, *, for_update: bool = False
) -> StoreSnapshot:
    """Read everything into memory, so that later changes to the files cannot affect a running server.

    Segments that a `previous` revision has in memory are not read again. `for_update` memory-maps the rows' features
    and probabilities instead, since an update reads few of them.
    """
    loaded_segments = previous.segments_by_files if previous else {}
    while True:
        manifest = Manifest.read_from(directory)
        try:
            return StoreSnapshot(_read_store(directory, manifest, device, loaded_segments, for_update), manifest)
        except StoreError:
            if Manifest.read_from(directory).id == manifest.id:  # Otherwise a writer replaced the files meanwhile.
                raise


def read_lineage(directory: Path) -> Lineage:
    """Read only the lineage. Raises `StoreError` if there is no intact store, or its format has no lineage file."""
    files = [file for file in Manifest.read_from(directory).files if file.role == "lineage"]
    if not files:
        raise StoreError(f"{directory} has no lineage file")
    files[0].verify_checksum(directory)
    return schema.LINEAGE.decode(*parse_document(read_bytes(directory / files[0].name)))


def _read_store(
    directory: Path,
    manifest: Manifest,
    device: Device,
    loaded_segments: dict[_SegmentFiles, Segment],
    for_update: bool,
) -> Store:
    segment_files = _get_segment_files(manifest)
    loaded_files = {file for files in loaded_segments.keys() & segment_files for file in files}
    try:
        documents, indexes = _read_files(
            directory, [file for file in manifest.files if file not in loaded_files], for_update
        )
        for version in range(manifest.version, FORMAT_VERSION):
            documents = MIGRATIONS[version](documents, manifest.metadata)
        model = schema.MODEL.decode(*documents["model"][0])
        calibration = schema.CALIBRATION.decode(*documents["calibration"][0])
        lineage = schema.LINEAGE.decode(*documents["lineage"][0])
        segments = list(_decode_segments(documents, indexes, map(loaded_segments.get, segment_files)))
    except StoreError:
        raise
    except (OSError, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise StoreError(f"could not read {directory}: {error!r}") from error

    corpus = Corpus(list(map(recalibration.restore_tile_max_probs, segments)), device)
    model, calibration = recalibration.recalibrate_if_outdated(model, corpus, calibration)
    if for_update:
        whitening = model.projection.whitening
        segments = [recalibration.restore_feature_norms(segment, whitening, calibration) for segment in corpus.segments]
        corpus = Corpus(segments, device)
    return Store(model, corpus, calibration, lineage)


def _decode_segments(
    documents: Documents, indexes: Iterator[Index], loaded_segments: Iterator[Segment | None]
) -> Iterator[Segment]:
    """Combine each labels document with its segment's immutable part, from memory if it is already loaded."""
    segment_documents = iter(documents["segment"])
    for labels_document in documents["labels"]:
        if loaded := next(loaded_segments, None):
            immutable_fields = vars(loaded) | {"nodes": vars(loaded.nodes)}
        else:
            immutable_fields = schema.SEGMENT.decode(*next(segment_documents)) | {"index": next(indexes)}
        label_fields = schema.LABELS.decode(*labels_document)
        nodes = Nodes(**immutable_fields["nodes"] | label_fields["nodes"])
        yield Segment(**immutable_fields | label_fields | {"nodes": nodes})


def _read_files(directory: Path, files: Sequence[StoreFile], memory_map: bool) -> tuple[Documents, Iterator[Index]]:
    """Files are read while their checksums are verified, but nothing is parsed until it has been verified."""

    def read_index(file: StoreFile) -> Index:
        file.verify_checksum(directory)  # FAISS does not validate its input.
        return faiss.read_index(str(directory / file.name))

    def read_contents(file: StoreFile) -> Any:
        return read_bytes(directory / file.name, memory_map=memory_map and file.role == "segment")

    document_files = [file for file in files if file.role != "index"]
    documents = defaultdict(list)
    with ThreadPoolExecutor() as pool:
        verifications = pool.map(lambda file: file.verify_checksum(directory), document_files)
        all_contents = pool.map(read_contents, document_files)
        # malloc has an arena for each thread, so indexes that are read on new threads would never reuse freed memory.
        indexes = [read_index(file) for file in files if file.role == "index"]
        for file, _, contents in zip(document_files, verifications, all_contents, strict=True):
            is_json = file.name.endswith(".json")
            documents[file.role].append(
                Document(json.loads(contents.tobytes()), {}) if is_json else parse_document(contents)
            )
    return documents, iter(indexes)


def _get_segment_files(manifest: Manifest) -> list[_SegmentFiles]:
    row_files = [file for file in manifest.files if file.role == "segment"]
    index_files = [file for file in manifest.files if file.role == "index"]
    return list(zip(row_files, index_files, strict=False))

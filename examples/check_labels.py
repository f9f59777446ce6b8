"""Check a batch of labelled texts before adding it to a training set. This needs an encoder, but no classifier.

Each CSV file has the columns id, text and label.

    python examples/check_labels.py prepare train.csv train.npz
    relgraph index train.npz -o store
    relgraph serve store --follow &
    python examples/check_labels.py check batch.csv --source vendor-a --add-to store > decisions.jsonl

With --add-to, the accepted rows are added to the store, so the server also checks later batches against them.
"""

import argparse
import csv
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from relgraph.client import Client, Scores, Unavailable
from relgraph.indexer.files import dataset
from relgraph.indexer.update import update

BATCH_SIZE = 64


@dataclass(frozen=True)
class EmbeddedTexts:
    ids: np.ndarray
    texts: list[str]
    labels: np.ndarray
    features: np.ndarray


@torch.no_grad()
def embed_texts(texts: list[str], model_name: str) -> np.ndarray:
    """Return (n, d) features: the mean of each text's token embeddings."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name)
    feature_batches = []
    for start in range(0, len(texts), BATCH_SIZE):
        inputs = tokenizer(texts[start : start + BATCH_SIZE], padding=True, truncation=True, return_tensors="pt")
        token_embeddings = model(**inputs).last_hidden_state
        mask = inputs["attention_mask"][..., None]
        feature_batches.append((token_embeddings * mask).sum(1) / mask.sum(1))
    return torch.cat(feature_batches).float().numpy()


def embed_table(path: Path, model_name: str) -> EmbeddedTexts:
    with path.open(encoding="utf-8-sig", newline="") as file:
        records = list(csv.DictReader(file))
    ids = np.array([record["id"] for record in records])
    texts = [record["text"] for record in records]
    labels = np.array([record["label"] for record in records])
    return EmbeddedTexts(ids, texts, labels, embed_texts(texts, model_name))


def choose_action(scores: Scores, row_index: int) -> dict[str, object]:
    """Return whether to accept a row or send it for review, with the reason."""
    if scores.is_outlier[row_index]:
        return {"action": "review", "reason": "outlier"}
    if scores.is_label_error[row_index]:
        return {
            "action": "review",
            "reason": "label",
            "suggested_label": str(scores.suggested_label[row_index]),
            "contradicted_by": [conflict.id for conflict in scores.conflicts[row_index]],
        }
    if scores.status[row_index] != "ok":  # For example, the label is not a known class.
        return {"action": "review", "reason": str(scores.status[row_index])}
    return {"action": "accept"}


def check_batch(batch: EmbeddedTexts, server: str, source: str, store_directory: Path | None) -> None:
    """Print a decision for each row, and add the accepted rows to `store_directory` unless it is None."""
    try:
        with Client(server) as client:
            scores = client.assess(
                batch.features, labels=batch.labels, ids=batch.ids, source=source, conflicts=3, observe=True
            )
    except Unavailable as error:  # Unlike an online request, a batch can be retried later.
        sys.exit(f"No rows were checked; retry later: {error}")

    accepted_indices = []
    for row_index, row_id in enumerate(batch.ids):
        decision = choose_action(scores, row_index)
        print(json.dumps({"id": row_id, **decision}))
        if decision["action"] == "accept":
            accepted_indices.append(row_index)
    for alert in scores.alerts:
        print(f"{alert.source}: {alert.kind} drift {'started' if alert.firing else 'ended'}", file=sys.stderr)

    if store_directory is None:
        return
    degradations = scores.summaries[0].harms
    if degradations:
        sys.exit(f"No rows were added, because the batch as a whole is degraded: {', '.join(degradations)}")
    if accepted_indices:
        accepted_rows = dataset(
            batch.features[accepted_indices], labels=batch.labels[accepted_indices], ids=batch.ids[accepted_indices]
        )
        update(store_directory, add=accepted_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    subparsers = parser.add_subparsers(dest="command", required=True)
    prepare_parser = subparsers.add_parser("prepare")
    prepare_parser.add_argument("table", type=Path)
    prepare_parser.add_argument("output", type=Path)
    check_parser = subparsers.add_parser("check")
    check_parser.add_argument("table", type=Path)
    check_parser.add_argument("--source", required=True, help="the labels' provider; drift is tracked per source")
    check_parser.add_argument("--server", default="127.0.0.1:50051")
    check_parser.add_argument("--add-to", type=Path, metavar="STORE", help="add the accepted rows to this store")
    options = parser.parse_args()

    batch = embed_table(options.table, options.model)
    if options.command == "prepare":
        np.savez(options.output, features=batch.features, labels=batch.labels, ids=batch.ids, previews=batch.texts)
    else:
        check_batch(batch, options.server, options.source, options.add_to)


if __name__ == "__main__":
    main()

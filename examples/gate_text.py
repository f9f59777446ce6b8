"""Add an out-of-distribution (OOD) filter to a Hugging Face text classifier, which then rejects OOD texts.

Each CSV file has the columns text and label. The model must not have been trained on held_out.csv.

    python examples/gate_text.py prepare train.csv train.npz
    python examples/gate_text.py prepare held_out.csv held_out.npz
    relgraph index train.npz --calibration held_out.npz -o store
    relgraph serve store &
    python examples/gate_text.py gate < texts.txt
"""

import argparse
import csv
import logging
import sys
import time
from pathlib import Path
from typing import Literal

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from relgraph.client import Client, Unavailable
from relgraph.client.capture import Captured, capture

BATCH_SIZE = 32
BACKOFF_SECONDS = 5
"""How long the server is not called after a failure, so that not every text waits for the timeout."""

type OodStatus = Literal["in-distribution", "ood", "unchecked"]


class TextClassifier:
    def __init__(self, model_name: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model_name)
        self._model = AutoModelForSequenceClassification.from_pretrained(model_name)
        config = self._model.config
        self.class_names = [config.id2label[class_index] for class_index in range(config.num_labels)]

    def capture_outputs(self, texts: list[str]) -> Captured:
        """Return the features and logits of `texts`."""
        text_batches = (texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE))
        inputs = (self._tokenizer(batch, padding=True, truncation=True, return_tensors="pt") for batch in text_batches)
        return capture(self._model, inputs)


class FilteredClassifier:
    """Set `fail_closed` if a wrong prediction costs more than none: unchecked texts are then rejected too."""

    def __init__(self, classifier: TextClassifier, client: Client, *, fail_closed: bool) -> None:
        self._classifier = classifier
        self._client = client
        self._fail_closed = fail_closed
        self._next_attempt_time = 0.0

    def classify_text(self, text: str) -> tuple[str | None, OodStatus]:
        """Return the predicted class, or None if the text is rejected, and the result of the OOD check."""
        outputs = self._classifier.capture_outputs([text])
        status = self._check_ood(outputs)
        if status == "ood" or (status == "unchecked" and self._fail_closed):
            return None, status
        return self._classifier.class_names[outputs.probs.argmax()], status

    def _check_ood(self, outputs: Captured) -> OodStatus:
        if time.monotonic() < self._next_attempt_time:
            return "unchecked"
        try:
            scores = self._client.score(outputs.features, outputs.probs, source="gate", alpha=0.01)
        except Unavailable as error:  # The server is down, overloaded or slow. Any other error is a bug, and is raised.
            logging.warning("The server is unavailable: %s", error)
            self._next_attempt_time = time.monotonic() + BACKOFF_SECONDS
            return "unchecked"
        return "ood" if scores.is_outlier[0] else "in-distribution"


def export_table(classifier: TextClassifier, table_path: Path, output_path: Path) -> None:
    """Write the features, logits and labels of a CSV file's texts, for `relgraph index`."""
    with table_path.open(encoding="utf-8-sig", newline="") as file:
        records = list(csv.DictReader(file))
    texts = [record["text"] for record in records]
    labels = [record["label"] for record in records]
    outputs = classifier.capture_outputs(texts)
    outputs.save(output_path, labels=labels, classes=classifier.class_names, previews=texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    subparsers = parser.add_subparsers(dest="command", required=True)
    prepare_parser = subparsers.add_parser("prepare")
    prepare_parser.add_argument("table", type=Path)
    prepare_parser.add_argument("output", type=Path)
    gate_parser = subparsers.add_parser("gate")
    gate_parser.add_argument("--server", default="127.0.0.1:50051")
    gate_parser.add_argument("--timeout", type=float, default=0.25, help="the timeout of each OOD check, in seconds")
    gate_parser.add_argument("--fail-closed", action="store_true", help="reject texts while the server is unavailable")
    options = parser.parse_args()

    classifier = TextClassifier(options.model)
    if options.command == "prepare":
        export_table(classifier, options.table, options.output)
        return
    with Client(options.server, timeout=options.timeout) as client:
        filtered_classifier = FilteredClassifier(classifier, client, fail_closed=options.fail_closed)
        for line in sys.stdin:
            text = line.strip()
            prediction, status = filtered_classifier.classify_text(text)
            print(prediction or "REJECTED", status, text, sep="\t", flush=True)


if __name__ == "__main__":
    main()

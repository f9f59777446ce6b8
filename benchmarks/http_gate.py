"""The latency of scoring one unlabelled row over HTTP and over gRPC, including the caller's encoding and decoding.

python benchmarks/http_gate.py
"""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import print_table, servers, synthetic

from relgraph.client import Client
from relgraph.indexer.index import index

STORE_SHAPES = ((40_000, 128, 10), (15_000, 384, 150), (20_000, 2048, 1000))
"""Rows, features and classes."""
CALIBRATION_ROWS = 2000
ROUND_COUNT = 20
CALLS_PER_ROUND = 100


def measure_median_latencies(requests: Sequence[Callable[[int], object]]) -> list[float]:
    """Return seconds for each function of a row index. Interleaving exposes them equally to other load."""
    latencies: list[list[float]] = [[] for _ in requests]
    for _ in range(ROUND_COUNT):
        for send_request, samples in zip(requests, latencies, strict=True):
            for row_index in range(CALLS_PER_ROUND):
                start = time.perf_counter()
                send_request(row_index)
                samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in latencies]


def measure_store(row_count: int, feature_count: int, class_count: int, directory: Path) -> list[str]:
    classifier = synthetic.SyntheticClassifier(class_count=class_count, feature_count=feature_count, noise_std=0.1)
    training = synthetic.as_dataset(classifier.sample_rows(row_count))
    calibration = synthetic.as_dataset(classifier.sample_rows(CALIBRATION_ROWS, seed=1))
    index(training, directory / "store", calibration)
    rows = classifier.sample_rows(CALLS_PER_ROUND, seed=2)

    def encode_row(row_index: int) -> bytes:
        payload = {"features": rows.features[row_index].tolist(), "probs": rows.probs[row_index].tolist()}
        return json.dumps(payload).encode()

    with (
        servers.run_server_process(directory / "store", directory, "--http-port", 0) as server,
        Client(server.target) as client,
        closing(HTTPConnection("127.0.0.1", server.http_port)) as connection,
    ):

        def post_body(body: bytes) -> list[bool]:
            connection.request("POST", "/v1/score", body, {"Content-Type": "application/json"})
            return json.load(connection.getresponse())["is_outlier"]

        encoded_bodies = [encode_row(row_index) for row_index in range(CALLS_PER_ROUND)]
        requests = [
            lambda row_index: client.score(rows.features[row_index], rows.probs[row_index]),
            lambda row_index: post_body(encode_row(row_index)),
            lambda row_index: post_body(encoded_bodies[row_index]),
        ]
        grpc_seconds, *http_seconds = measure_median_latencies(requests)
    return [
        f"{row_count:,} x {feature_count:,}, {class_count:,} classes",
        f"{1000 * grpc_seconds:.2f} ms",
        *(f"{1000 * seconds:.2f} ms ({seconds / grpc_seconds:.2f})" for seconds in http_seconds),
    ]


def main() -> None:
    with TemporaryDirectory() as directory:
        table_rows = (measure_store(*shape, Path(directory, str(number))) for number, shape in enumerate(STORE_SHAPES))
        print_table(["store", "gRPC", "HTTP (ratio)", "HTTP, body encoded beforehand"], table_rows)


if __name__ == "__main__":
    main()

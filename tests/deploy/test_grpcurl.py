"""Calls through gRPC reflection, without the Python client or the proto file."""

import json

import pytest
from deploy.tools import run_tool
from google.protobuf.json_format import Parse
from synthetic import CLASS_NAMES

from relgraph.v1 import relgraph_pb2 as pb


def test_a_row_of_json_numbers_is_scored(data_generator, server, client):
    rows, (true_label,) = data_generator.sample_with_true_labels(1, seed=3)
    features, probs = rows.features[0].tolist(), rows.probs[0].tolist()
    labels = [CLASS_NAMES[true_label - 3]]
    request = {
        "features": {"values": features},
        "probs": {"values": probs},
        "labels": {"names": labels},
        "conflicts": 2,
    }

    method = "relgraph.v1.RelgraphService/Score"
    output = run_tool("grpcurl", "-plaintext", "-d", json.dumps(request), server.target, method)

    response = Parse(output, pb.ScoreResponse())
    expected = client.score(features, probs, labels, conflicts=2)
    assert response.status == [pb.ROW_STATUS_OK]
    assert response.is_label_error == [True]
    assert response.suggested_label.names == [CLASS_NAMES[true_label]]
    assert response.outlier_p[:] == pytest.approx(expected.outlier_p)
    assert response.conflicts.ids == [conflict.id for conflict in expected.conflicts[0]] != []


def test_the_services_are_listed(server):
    service_names = run_tool("grpcurl", "-plaintext", server.target, "list").split()
    assert {"relgraph.v1.RelgraphService", "grpc.health.v1.Health"} <= set(service_names)

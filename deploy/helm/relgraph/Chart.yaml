apiVersion: v2
name: relgraph
description: Outlier scores, label checks and drift alerts for a classifier's traffic, over gRPC
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.28.0-0"

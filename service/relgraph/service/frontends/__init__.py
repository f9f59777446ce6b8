"""The entry points: gRPC, HTTP, the metrics port, and `Scorer` for callers in the same process."""

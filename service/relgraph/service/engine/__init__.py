"""Request processing that is independent of the transport. Nothing in this package imports gRPC or HTTP."""

"""Request and result types, errors and the input parser, shared by the clients, the indexer and the service.

This package ships in the thin client wheel, so it imports neither gRPC nor numba. It needs numpy; `messages` also needs
protobuf, and `pages` needs jinja2.
"""

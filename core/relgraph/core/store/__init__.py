"""Persistence: a directory with everything that a server needs. docs/store.md describes the format."""

"""The `relgraph` command."""

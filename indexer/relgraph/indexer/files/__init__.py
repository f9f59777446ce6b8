"""Readers of users' data, and the writer of result tables."""

from relgraph.indexer.files.builder import dataset
from relgraph.indexer.files.heads import read_head
from relgraph.indexer.files.reader import read
from relgraph.indexer.files.writer import check_destination, write_table

__all__ = ["check_destination", "dataset", "read", "read_head", "write_table"]

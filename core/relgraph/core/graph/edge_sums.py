"""The graph's one primitive: a reduction over the edges between n rows and m stored nodes (the columns).

Served scores, conflicts and every round of the max-cut are such tasks. `cpu_executor` and `triton_executor` run them.
"""

from typing import NamedTuple

from msgspec import Struct

from relgraph.core.graph.kernel import Kernel
from relgraph.core.graph.nodes import Nodes
from relgraph.core.graph.tiles import Tiles
from relgraph.core.runtime.devices import Array


class EdgeSumTask(Struct, frozen=True):
    """All arrays must be on the same device."""

    kernel: Kernel
    rows: Nodes
    columns: Tiles
    column_factors: Array
    """(m,) float32."""
    row_factors: Array | None = None
    """(n,) float32. If given, the column sums are computed too."""
    signed: bool = True
    """True sums the edge weight w; False sums the kernel value k."""
    self_columns: Array | None = None
    """(n,) each row's own index among the columns, to exclude its edge to itself."""
    row_offset: int | None = None
    """If the rows are `columns.nodes[row_offset:]`, setting this computes each pair only once.

    A row then skips the tiles before its own, and its own tile adds nothing to its row sum. After all rows have been
    processed, a node's total is its row sum plus its column sum.
    """
    top_k: int = 0
    """How many of each row's largest edge weights to return."""
    probability_tolerance: float = 0
    """The CPU executor may drop classes from a tile, if that lowers no p_i . p_j by more than twice this."""


class EdgeSums(NamedTuple):
    row_sums: Array
    """(n,) the sum over columns j of column_factors[j] * w(i, j)."""
    column_sums: Array
    """(m,) the sum over rows i of row_factors[i] * w(i, j). Empty without row factors."""
    top_weights: Array
    """(n, top_k) each row's largest positive w in descending order, padded with 0."""
    top_columns: Array
    """(n, top_k) the column indices of those edges."""

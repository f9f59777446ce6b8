"""The relation kernel.

b(i, j) = similarity(f_i, f_j) * (p_i . p_j), set to 0 unless it exceeds the cutoff
k(i, j) = b(i, j) ^ temperature
w(i, j) = +k if the labels differ, and -k if they agree. This is the edge weight; the paper's relation r is -w.
"""

import math
from dataclasses import dataclass
from typing import Literal

from relgraph.core.errors import InputError

DEFAULT_PENALTY = 0.05
"""The paper's threshold on the cut score, above which a row joins the noisy set."""


@dataclass(frozen=True)
class Kernel:
    """The defaults are the paper's for label noise detection."""

    temperature: float = 4.0
    cutoff: float = 0.03
    similarity: Literal["cosine", "rbf"] = "cosine"
    """max(0, cos), or exp(-gamma * |u - v|^2) between the L2-normalized features."""
    gamma: float = 1.0
    use_probs: bool = True
    """Whether b includes the factor p_i . p_j. Without it, no pair can be skipped."""

    def __post_init__(self) -> None:
        if not (0 < self.temperature < math.inf and 0 < self.gamma < math.inf):
            raise InputError(f"temperature and gamma must be above 0, not {self.temperature} and {self.gamma}")
        if not 0 <= self.cutoff < 1:
            raise InputError(f"the cutoff must be at least 0 and below 1, not {self.cutoff}")
        if self.similarity not in ("cosine", "rbf"):
            raise InputError(f"the similarity must be cosine or rbf, not {self.similarity!r}")


def validate_penalty(penalty: float) -> None:
    if not 0 <= penalty < 1:
        raise InputError(f"the penalty must be at least 0 and below 1, not {penalty}")

"""Online scoring against a store: in this process with `Scorer`, or in a server.

A request passes through decoding, validation, batching, scoring, drift detection and encoding. `frontends` does the
first and the last step, and `engine` the others. `sources` holds the drift state, and `persistence` saves it.
"""

lazy from relgraph.service.frontends.scorer import Scorer

__all__ = ["Scorer"]

"""Drift detection for each source of traffic, at a constant cost per row.

`detector` defines the interface that `mean_shift`, `degradation` and `columns` implement. `monitor` runs the detectors
on a stream, and `assessment` runs them on a whole batch.
"""

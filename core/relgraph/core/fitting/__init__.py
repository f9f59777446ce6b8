"""The procedures that fit a model: on the training rows, on the calibration rows, and on OOD examples."""

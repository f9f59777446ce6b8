"""What is fitted once on the training and calibration rows: feature scaling, whitening, head, noise and calibration."""

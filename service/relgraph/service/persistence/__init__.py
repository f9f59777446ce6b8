"""Saving and restoring the drift state, in a directory that several replicas may share."""

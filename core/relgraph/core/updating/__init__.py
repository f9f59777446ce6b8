"""Incremental changes to a corpus under a fixed model, at a cost proportional to the change."""

"""The in-memory state of each source of traffic: its drift monitor, its alerts and its counters."""

"""Execution infrastructure: JIT compilation, threads, GPUs and the ranks of a distributed job."""

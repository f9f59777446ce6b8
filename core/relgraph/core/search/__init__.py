"""The stored training rows and their FAISS index: neighbor search and kernel sums. It does not depend on the model."""

"""The Neural Relation Graph (Kim, Yun and Song, NeurIPS 2023), computed without materializing its n x n matrix."""

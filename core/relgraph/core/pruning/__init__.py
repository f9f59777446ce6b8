"""Finding the common structure of several sources (Barnes, Gisolfi, Fiterau and Dubrawski, AAAI 2015).

Start at `methods`. It projects the rows (`projection`) and assigns them to cells, either by k-means (`cells`) or by the
sources' nearest-neighbor vote (`votes`). `disagreements` selects the rows that may be removed. `densities` measures the
divergence between the sources' distributions over the cells, and `greedy` removes the rows that reduce it most.

Shapes use n for rows, S for sources and C for classes.
"""

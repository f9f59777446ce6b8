"""The formulas of the result columns, one score per module. They read `RowStatistics`, and always run on the CPU."""

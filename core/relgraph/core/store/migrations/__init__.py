"""Everything that concerns older store formats. A store is upgraded in memory, and its files are never modified."""

"""Working on users' data offline: `files` reads it, and `audit`, `index` and `prune` each do one job on it."""

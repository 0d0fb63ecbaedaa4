"""A folder with one .hpt file for each rank of a job, and a manifest that commits the set."""

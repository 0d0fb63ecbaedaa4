"""The .keras archive: HDF5 weights and a configuration. Read only."""

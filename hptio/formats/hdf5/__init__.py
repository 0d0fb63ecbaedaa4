"""HDF5, as Keras saves weights. Read only, through h5py."""

"""`pack` and `unpack`: whole trees of folders, made smaller and given back byte for byte."""

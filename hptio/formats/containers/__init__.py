"""Archives and compressed streams that hold the files of other formats: zip, tar, gzip and zstd."""

"""The safetensors format, streamed through our own I/O."""

"""Dequantising the weights of other libraries. Start reading at `weights.dequantise`."""

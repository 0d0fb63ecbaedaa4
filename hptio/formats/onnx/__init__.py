"""The weights of an ONNX model. Read only, through the onnx package."""

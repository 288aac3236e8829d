"""Writing an export: the ONNX graph, sample rows, and test vectors for a port to another language."""

"""Predictors as ONNX files. Each is checked with onnxruntime before it is written."""

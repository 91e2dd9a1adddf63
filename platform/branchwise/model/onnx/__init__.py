"""An `apart` model as ONNX graphs, which answer without torch."""

EMBEDDINGS = "embeddings.npy"
ENCODER = "encoder.onnx"
INT8_ENCODER = "encoder.int8.onnx"
HEAD = "head.onnx"
BLEND = "blend.safetensors"

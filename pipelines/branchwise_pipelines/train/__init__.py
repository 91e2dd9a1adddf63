"""Fine-tuning on Ray Train with DeepSpeed."""

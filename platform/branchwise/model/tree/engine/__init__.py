"""The token tree's inference engine: fused layers and a prefix cache."""

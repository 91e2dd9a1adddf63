"""The `pair` layout: a pretrained reranker or entailment model reads the state with each option."""

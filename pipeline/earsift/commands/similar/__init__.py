"""The similar command: searching the embeddings of a store."""

"""The generic parts: sources, maps, batching and branching."""

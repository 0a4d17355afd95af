"""Storage wrappers, each of which adds one behaviour to a shared store."""

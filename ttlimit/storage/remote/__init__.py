"""What all shared stores have in common: records, keys and command batching."""

"""The API that all limiter classes share: decisions, waiting, permits and decorators."""

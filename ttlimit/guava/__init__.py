"""The port of the Guava counter limiter."""

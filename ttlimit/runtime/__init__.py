"""Clocks, locks, wake events and fork handling."""

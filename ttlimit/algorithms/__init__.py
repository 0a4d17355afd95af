"""The rate limiting algorithms, as pure functions of a state, a time and a cost."""

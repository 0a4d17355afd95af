"""Value types and input validation. Nothing here uses threads or I/O."""

"""Storage in this process's memory."""

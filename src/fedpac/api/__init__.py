"""The Python functions. They check their input once, call the floors below, and build the result."""

"""What `plan`, `audit` and `train` return: frozen objects that save, load and explain themselves."""

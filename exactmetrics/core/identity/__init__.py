"""Which sample a row is, which rank counts it, and whether every sample arrived."""

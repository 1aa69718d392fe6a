"""Numerical building blocks, tensor in and tensor out. They know no metric and no process group."""

"""Structured grids, cut into one block for each rank."""

"""Points that are divided among ranks, and the search for their neighbors."""

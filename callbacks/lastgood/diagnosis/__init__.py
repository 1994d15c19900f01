"""Where a bad value came from: all of the search that needs no framework."""

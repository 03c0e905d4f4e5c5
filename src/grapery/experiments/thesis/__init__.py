"""Each figure of the thesis: the runs that it needs, its panels, and its claims checked against those runs."""

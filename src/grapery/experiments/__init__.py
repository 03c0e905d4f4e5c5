"""Sweeps over grids of runs, and the thesis's figures, which are sweeps too."""

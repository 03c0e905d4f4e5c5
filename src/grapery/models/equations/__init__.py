"""Factored MDPs from equations: array expressions that are stored as a few small factors instead of a matrix.

`specification` keeps the user's functions. `tabulation` calls them to build `ModelFactors`, `contraction_order` chooses
how to multiply by the factors, `contraction_plan` and `kernels` do so, and `dynamics` presents that to the solvers.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["shocks"])

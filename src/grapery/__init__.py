"""Solve, evaluate and learn Markov decision processes, with answers that hold up under noise.

Names are loaded on first use, from the imports listed in `__init__.pyi`.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

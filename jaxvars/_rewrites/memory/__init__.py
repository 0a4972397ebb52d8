"""Fitting a function and its gradient into a memory budget.

`opening` inlines the function's calls. `regions` finds the oversized values, and has `loops`
compute them in blocks, by the rules in `cutting`. `recomputing` drops what is cheaper to compute
again. `planning` tries these in turn, and `estimating` tells it when to stop.
"""

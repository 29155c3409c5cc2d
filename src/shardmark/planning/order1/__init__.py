"""Takes a state of order 1, which the first release ran, onto today's order. All that order 1 needs lies here.

The arithmetic in these files is that of the first release, and must not follow later changes of the engine.
"""

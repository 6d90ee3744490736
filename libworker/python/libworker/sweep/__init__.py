"""pssweep: runs a grid of jobs through psrun, and reports how they scale.

It is a program, and has no Python interface but main().
"""

from libworker.sweep._cli import main

__all__ = ["main"]

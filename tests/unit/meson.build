# Unit tests of the base, the protocol and the cores.

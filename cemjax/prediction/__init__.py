"""p(y | x) as a `Mixture`.

A *kernel* answers one question for one `Block` of rows, in standard units. `runner` runs a kernel
over any number of rows, and `unscaling` takes the answer back to the user's units.
"""

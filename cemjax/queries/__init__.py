"""The machinery behind `Mixture`.

A *kernel* answers one question for one `Block` of rows, in standard units and with rows on the last
axis. `reading` takes the user's arrays in, `driver` runs a kernel over any number of rows, and
`units` takes the answer back out.
"""

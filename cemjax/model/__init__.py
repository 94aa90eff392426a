"""What is fitted. Gates and experts each own their density, their sums, their prior and their step.

Rows lie along the last axis: a block of B inputs is (Dx, B). There are M components.
"""

"""What the other layers stand on: arrays, matrices, trees, keys and the hardware."""

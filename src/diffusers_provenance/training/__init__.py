"""The training loop, and the methods that use it: `promark`, `dualmark`, `mirror` and `codec`."""

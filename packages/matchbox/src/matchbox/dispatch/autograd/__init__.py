"""The parts of autograd that are no ops: backward passes, hooks, flags and custom functions."""

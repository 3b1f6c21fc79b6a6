"""The ways into per-example code: a decorated call, a module that gets a batch, a compiler."""

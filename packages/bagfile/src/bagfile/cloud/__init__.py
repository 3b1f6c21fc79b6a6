"""Object stores and web servers. Nothing here imports a client before it is needed."""

"""Changes that only some examples make to something that all of them share."""

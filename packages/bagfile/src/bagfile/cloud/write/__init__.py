"""Write bags to a store: build them on the local disk, then upload them."""

"""Tables as people save them, for `compare` and for `data=table`."""

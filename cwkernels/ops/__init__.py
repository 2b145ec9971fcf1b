"""The connection to torch: operators, derivatives and process groups."""

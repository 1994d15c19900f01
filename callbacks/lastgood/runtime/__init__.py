"""The five concepts, as far as they need no framework, and the parts of a `Run`."""

"""Summary → text and JSON. Each view is its own module, imported by whoever needs it."""

"""The export command: choosing rows of a store, and writing them for other tools."""

"""The store: a directory that holds the catalog, results, cached features and models between runs."""

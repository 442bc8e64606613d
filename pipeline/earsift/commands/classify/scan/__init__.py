"""Listing of the inputs, and the update of a store's catalog to match them."""

"""Listing the files of directories, globs, buckets and lists.

A *list* is a text file or table of paths and URLs, given with `--from-list`. A *scope* is the part of an
input that one task lists.
"""

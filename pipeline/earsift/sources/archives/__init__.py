"""Readers for tar, zip, WARC, Parquet and Arrow files that extract nothing in advance.

`splits` is the entry point. A format module lists the *entries* of an archive from its headers, and `members`
loads the requested entries as *members*. An *archive split* is a range of entries that one task reads.
"""

"""Reading Parquet pages that are too large for memory, which no library supports.

Arrow's writer puts 1,024 values in a page regardless of their size, and its reader needs three times the page
size in memory. `spool.ValueSpool`, the only entry point, streams each large value to a temporary file and
gives Arrow rewritten pages that contain references to those values.
"""

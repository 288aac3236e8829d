"""A file for each format other than delimited text and Parquet. `detect.py` tells them all apart."""

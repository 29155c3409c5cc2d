"""One format a file. Each turns the bytes of a file into pieces of rows, under the protocol of reader.py."""

"""From the bytes of files to blocks of rows: a reader for each format, and the source that deals their files out."""

"""What readers and stages are made of: blocks of rows, their origins, lanes, and the protocol in node.py."""

"""From files to lanes: which lane reads which places, and which rows are held out."""

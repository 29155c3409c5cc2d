"""Where rows come from: files and their bytes, the deal into lanes, and a reader for each format."""

"""What a recipe does to rows, one stage a file. ``pipeline.node`` has their protocol."""

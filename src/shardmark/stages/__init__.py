"""What happens to rows on their way down a lane. Stages save positions, never contents."""

"""A request's way through the stages."""

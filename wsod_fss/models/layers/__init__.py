"""Feature containers and shared layers."""

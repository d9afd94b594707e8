"""Rules about shapes, views and data movement."""

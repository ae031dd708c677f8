"""Identifies and decodes images, PDF pages and videos."""

"""Asking a teacher for rewrites, and judging them."""

"""Checks that refuse a mistaken job before its first update."""

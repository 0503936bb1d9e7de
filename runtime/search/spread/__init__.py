"""Shares one search among a pool's workers: whole `members` while there are many, and then `subtrees`.

Each worker runs the checker on what it proves, and returns the steps. The caller's books cover the region.
"""

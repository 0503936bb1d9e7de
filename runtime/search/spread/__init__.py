"""Shares one search among a pool's workers: whole `members` while there are many, and then `subtrees`.

Each worker runs the checker on what it proves, and returns the checker's result. The caller's judge gives the verdicts.
"""

"""Decides requirements by attack and input splitting."""

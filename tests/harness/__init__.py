"""Helpers shared by the tests of every package. Nothing here imports a package under test."""

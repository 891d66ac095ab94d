"""Corrections for the ops that torch traces differently from how it runs them."""

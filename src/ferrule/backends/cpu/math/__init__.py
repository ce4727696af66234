"""Elementwise operations as inline vector code."""

"""Trains and measures kimi-nano, the toy model in models/kimi-nano. See docs/demo.md."""

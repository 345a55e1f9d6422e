"""Caps on requests in flight: who holds each slot, and until when."""

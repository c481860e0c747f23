"""Turns a plan into batches, ahead of the trainer's need."""

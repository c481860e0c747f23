"""Clips of video, decoded by PyAV."""

"""Runs requests: inline, in threads, or on Ray's workers. base.py has the seam, and choose.py picks one."""

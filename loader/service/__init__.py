"""Who runs the workers: a private Ray on this machine, or the user's cluster."""

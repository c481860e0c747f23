"""What trainers and workers send to each other, and the shared memory that results travel in."""

"""What every other package uses: errors, argument checks, limits, threads and facts of the machine."""

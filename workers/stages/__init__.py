"""The steps from files to a dataset's records: reading, joining, selecting, pictures and users' maps."""

"""The steps from files to a dataset's records: reading, zipping, decoding pictures and the user's maps."""

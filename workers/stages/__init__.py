"""The steps from files to a dataset's records: reading, joining, selecting, decoding pictures and the user's
maps.
"""

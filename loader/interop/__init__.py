"""Other libraries' arrays and ranks. Each library is imported only when it is needed."""

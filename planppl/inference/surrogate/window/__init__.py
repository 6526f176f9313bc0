"""The sliding window, which gives the yields of a file and filters a stream."""

"""The parts of the figures: their files, time axes and panels."""

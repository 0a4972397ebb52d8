"""Running a step when each replica holds only a part of some variables."""

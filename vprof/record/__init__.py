"""Running a command under nsys. Only the standard library is used, so that a copy works in any container."""

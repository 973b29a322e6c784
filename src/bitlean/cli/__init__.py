"""The command line: arguments, reading users' files, printing."""

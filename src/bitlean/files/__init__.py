"""Finding, reading and writing files, whatever they hold."""

"""One thin module a command: flags in, one library call, output."""

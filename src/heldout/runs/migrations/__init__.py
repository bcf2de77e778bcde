"""The only code that knows an older format. Each module upgrades one kind of stored thing.

The functions are pure, and are applied in memory whenever something is read, so reading never
changes a file. A run that is written to again, as by resuming it, then holds files of several
versions. So each function tells the version from the very thing that it is given, and returns what
is already up to date as it is.
"""

# The daemon.
subdir('optimizer')

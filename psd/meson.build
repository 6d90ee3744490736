# The daemon.
subdir('checkpoint')
subdir('optimizer')

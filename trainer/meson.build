# The trainer.
subdir('backend/cuda')
subdir('data')

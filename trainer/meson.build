# The trainer.
subdir('backend/cuda')

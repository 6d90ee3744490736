# The trainer.

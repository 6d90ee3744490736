import sys

from libworker.sweep import main

sys.exit(main())

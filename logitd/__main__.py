import sys

from logitd.cli import main

sys.exit(main())

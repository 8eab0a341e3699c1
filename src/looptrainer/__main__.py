import sys

from looptrainer.cli import main

sys.exit(main())

import sys

from jfsl.cli import main

sys.exit(main())

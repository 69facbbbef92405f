import sys

from geru._cli import main

sys.exit(main())

import sys

from geru._api.cli import main

sys.exit(main())

import sys

from art_s2o.cli import main

sys.exit(main())

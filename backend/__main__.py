import sys

from fusionbackend.command import main

sys.exit(main())

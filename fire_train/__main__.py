"""`python -m fire_train`, which is also what torchrun's `-m fire_train` starts."""

import sys

from fire_train.cli import main

sys.exit(main())

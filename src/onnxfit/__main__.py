"""`python -m onnxfit`"""

import sys

from onnxfit.cli import main

sys.exit(main())

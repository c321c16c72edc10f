"""Holds the qnn profile against Qualcomm's HTP compiler. Needs the qnn extra.

python tools/probe_qnn.py [OP ...]
"""

import sys

import probing

if __name__ == "__main__":
    probing.probe("qnn", probing.in_one_child("qnn-htp"), sys.argv[1:])

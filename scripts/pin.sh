#!/bin/sh
# Rewrites constraints.txt from what is installed in .venv.
set -eu
{
    echo "# Written by scripts/pin.sh. torch pins its own CUDA packages."
    echo 'torch==2.14.1; platform_machine == "x86_64"'
    echo 'torchvision==0.29.1; platform_machine == "x86_64"'
    .venv/bin/python -m pip freeze --exclude-editable |
        grep -viE '^(torch|torchvision|triton|nvidia-.*|cuda-.*)=='
} >constraints.txt

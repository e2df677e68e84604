#!/bin/sh
# The pymon command, as `make install` writes it.

# A signal for the job must not end these commands while Python starts. They ignore signals from
# then on too. 17 to 22 are left out: they are SIGCHLD and job control. 32 and 33 are the C library's.
if [ "$1" = mark ] || [ "$1" = params ] || { [ "$1" = tee ] && [ ! -t 0 ]; }; then
	trap '' 1 2 3 4 5 6 7 8 10 11 12 13 14 15 16 23 24 25 26 27 28 29 30 31 34 35 36 37 38 39 40 \
		41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63 64
fi

# This link to Python names the process, so that `pkill python` misses it from the start.
exec "@PYMON_ENV@/bin/pymon-launch" -I -m pymon "$@"

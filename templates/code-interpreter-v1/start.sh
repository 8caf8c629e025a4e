#!/bin/sh
# The template's start command. Cells run as root, so that "!apt-get install" works in them.
[ "$(id -u)" = 0 ] || exec sudo --preserve-env --set-home env PATH="$PATH" "$0"

# A cell or a command may kill the server.
while :; do
	python3 -P -m bulkhead_interpreter
	sleep 1
done

#!/bin/sh
# udhcpc's hook; the lease comes in the environment.
if [ "$1" = bound ]; then ifconfig "${interface:?}" "${ip:?}" netmask "${subnet:?}"; fi

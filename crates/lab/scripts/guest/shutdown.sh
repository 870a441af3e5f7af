#!/bin/sh
# Both the power button and the guest agent end up here.
sync
/bin/poweroff -f

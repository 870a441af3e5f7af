//! Disks that administrators and backup tools have touched.

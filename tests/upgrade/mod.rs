//! What the released version stored is taken over with no restart and no loss.

//! Decides what to do next for a VirtualMachine or a machine. Nothing here does I/O or reads a
//! clock: each decision is a function of a spec, a record, an observation and the time.

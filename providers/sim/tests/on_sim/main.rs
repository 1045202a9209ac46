//! The fabric itself, and the core of `dapl` as programs on the fabric see it.

mod fabric;
mod rig;
mod transfers;

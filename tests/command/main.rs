//! Runs the `dapl` command as a user would.

mod conform;
mod doctor;
mod info;
mod install;
mod log;
mod peers;
mod perf;
mod ping;
mod soak;
mod support;
mod usage;
#[path = "../common/wait.rs"]
mod wait;

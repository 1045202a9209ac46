//! What an operator sees: counters and logs.

mod counters;
#[path = "../common/link.rs"]
mod link;
mod logs;
mod rig;
#[path = "../common/wait.rs"]
mod wait;
#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../../evd/tests/support/mod.rs"]
mod wire;

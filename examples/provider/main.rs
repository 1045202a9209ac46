//! A provider written as an outsider would write one, and put through the conformance kit.
//!
//! ```text
//! cargo run --example provider
//! ```
//!
//! `wire.rs` is the transport: channels between threads. `loopback.rs` makes it a provider.

mod loopback;
mod wire;

use dapl::Adapter;

use crate::loopback::Loopback;

fn main() {
    dapl_conformance::assert_conforms(|mode| Adapter::builder(Loopback).progress(mode).open());
}

#[test]
fn conforms() {
    main();
}
